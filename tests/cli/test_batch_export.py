"""`batch --export`. It starts nothing, so it is called in process."""

import datetime
import json

import openpyxl
import pytest

from supervisor.cli import main
from supervisor.testing import finish, http_error, refuse, stall, usage
from tests.cli.running import prompt_of, started, streamsup
from tests.cli.tables import read_table, write_table

DAY = datetime.datetime(2024, 2, 29)


@pytest.fixture
def export(home, capfd):
    def export(command, name):
        status = main([*map(str, command), "--export", str(home / name)], standalone_mode=False)
        return status, capfd.readouterr().err

    return export


@pytest.fixture
def echoed(serve, home):
    """Runs a batch whose answers are its prompts, and gives its command."""

    async def echoed(name, *more):
        await serve(lambda request: [prompt_of(request)], via="standalone")
        command = ["batch", home / name, "-o", home / "out.jsonl", *more]
        ran = await streamsup(*command)
        assert ran.status == 0, ran.err
        return command

    return echoed


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


async def test_each_row_has_its_status_even_while_the_batch_runs(serve, export, home):
    turns = {"cut": ["Ha", finish("length")], "no": [refuse("No.")], "bad": [http_error(400)]}
    turns |= {"ok": ["Fine"], "old": ["Stale"], "slow": [stall()]}
    mock = await serve(lambda request: turns[prompt_of(request)], via="standalone")
    rows = [["ID", "Prompt", "Status"], *([f"0{n}", text, "new"] for n, text in enumerate(turns))]
    write_table(home / "in.csv", rows)
    command = ["batch", home / "in.csv", "-o", home / "out.jsonl", "-j", 1]
    async with started(*command, columns=100) as running:
        await running.until("5/6")
        await running.until(" tokens")
        await mock.wait_for_requests(6)
        rows[5][1] = "edited"
        write_table(home / "in.csv", [*rows, ["06", "", "new"]])
        assert export(command, "out.csv")[0] == export(command, "out.xlsx")[0] == 0
    header, *table = read_table(home / "out.csv")
    assert header == ["ID", "Prompt", "Status", "answer", "status_2", "detail"]
    assert [row[:5] for row in table] == [
        ["00", "cut", "new", "Ha", "cut_short"],
        ["01", "no", "new", "", "refused"],
        ["02", "bad", "new", "", "failed"],
        ["03", "ok", "new", "Fine", "completed"],
        ["04", "edited", "new", "", "changed"],
        ["05", "slow", "new", "", "not_run"],
        ["06", "", "new", "", "failed"],
    ]
    assert (table[1][5], "400" in table[2][5]) == ("No.", True)
    assert (read_table(home / "out.xlsx"), len(mock.requests)) == ([header, *table], 6)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
async def test_only_an_edit_to_its_request_costs_a_row_its_answer(serve, export, home, name):
    def write(*rows):
        if name == "in.csv":
            write_table(home / name, [list(rows[0]), *(list(row.values()) for row in rows)])
        else:
            (home / name).write_text("\n".join(map(json.dumps, rows)))

    mock = await serve(lambda request: [prompt_of(request)], via="standalone")
    command = ["batch", home / name, "-o", home / "out.jsonl", "-j", 1]
    write({"prompt": "a", "note": ""}, {"prompt": "b", "note": ""})
    await streamsup(*command)
    write({"prompt": "a", "note": "ok", "by": "me"}, {"prompt": "B", "note": "", "by": ""})
    assert export(command, "out.csv")[0] == 0
    assert [row[:5] for row in read_table(home / "out.csv")[1:]] == [
        ["a", "ok", "me", "a", "completed"],
        ["B", "", "", "", "changed"],
    ]
    await streamsup(*command)
    assert list(map(prompt_of, mock.requests)) == ["a", "b", "B"]


async def test_a_column_for_each_field_and_cells_keep_their_types(echoed, export, home):
    first = {"stars": 5, "Code": "007", "tags": ["é"], "ok": True, "big": 2**63, "answer": "a"}
    answers = [json.dumps(first), '{"stars": -1.5, "Code": null}']
    book = openpyxl.Workbook()
    book.active.append(["Reviews"])
    book.active.append([])
    book.active.append(["id", "prompt", "code", "day"])
    book.active.append([7, answers[0], "0042", DAY])
    book.active.append([])
    book.active.append([8, answers[1], 123456789012, None, "aside"])
    book.active["A4"].number_format = "000"
    book.save(home / "in.xlsx")
    properties = {"properties": {name: {} for name in first}}
    schema = json.dumps({"$ref": "#/$defs/Review", "$defs": {"Review": properties}})
    command = await echoed("in.xlsx", "--schema", schema)

    assert export(command, "out.xlsx")[0] == export(command, "out.csv")[0] == 0
    header, one, two = read_table(home / "out.xlsx")
    assert header[4:8] == ["#5", "answer", "status", "detail"]
    assert header[8:] == ["stars", "Code_2", "tags", "ok", "big", "answer_2"]
    assert one[:4] == [7, answers[0], "0042", DAY]
    assert one[8:] == [5, "007", '["é"]', True, str(2**63), "a"]
    assert (two[2:5], two[8:10]) == ([123456789012, "", "aside"], [-1.5, ""])
    assert openpyxl.load_workbook(home / "out.xlsx").active["A2"].number_format == "000"
    assert [row[0] for row in read_table(home / "out.csv")] == ["id", "007", "8"]


async def test_text_stays_text_and_whole(echoed, export, home):
    formulas = ["=1+1", "+A1", "-2+3", "-$A$1", "@SUM(A1)", "\t=1", "\uff1d1+1"]
    plain = [
        "-5",
        "-$3.00",
        "-1,5 €",
        "-1.2E+05",
        "007",
        "#N/A",
        ' a,"b"\r\n',
        "\0\x1b[2J\uffff",
        "_x0041_",
        "x" * 32_767,
    ]
    long = ["y" * 32_768, "😀\x01" * 20_000]
    write_prompts(home / "in.jsonl", formulas + plain + long)
    command = await echoed("in.jsonl")
    assert export(command, "out.xlsx")[0] == export(command, "out.csv")[0] == 0

    answers = [row[1] for row in read_table(home / "out.csv")[1:]]
    assert answers == [f"'{text}" for text in formulas] + plain + long
    *answers, start, other = (row[1] for row in read_table(home / "out.xlsx")[1:])
    assert answers == formulas + plain
    rest = {place: pieces for place, *pieces in read_table(home / "out.xlsx", "Long cells")}
    for place, cell, text in zip(["B19", "B20"], [start, other], long, strict=True):
        pointer = f" [goes on in the sheet Long cells, at {place}]"
        assert cell.removesuffix(pointer) + "".join(rest[place]) == text
        assert max(len(piece.encode("utf-16-le")) for piece in [cell, *rest[place]]) <= 2 * 32_767


async def test_it_replaces_only_an_export_that_nobody_has_saved_since(echoed, export, home):
    (home / "in.csv").write_text("prompt;n\nHi;1\n")
    command = await echoed("in.csv")
    for name in ["out.csv", "out.xlsx"] * 2:
        assert export(command, name)[0] == 0
    assert (home / "out.csv").read_text().endswith('"Hi";"1";"Hi";"completed";""\n')

    (home / "out.csv").write_text((home / "out.csv").read_text().replace("Hi", "Ho"))
    openpyxl.load_workbook(home / "out.xlsx").save(home / "out.xlsx")
    (home / "link.csv").symlink_to("in.csv")
    (home / "results.csv").hardlink_to(home / "out.jsonl")
    before = {path: path.read_bytes() for path in home.glob("*.*")}
    for name, words in [
        *((name, "edited since") for name in ("out.csv", "out.xlsx")),
        *((name, "is the input or the results") for name in ("in.csv", "link.csv", "results.csv")),
        ("out.ods", ".csv or .xlsx"),
        ("missing/new.csv", "folder is missing"),
    ]:
        status, err = export(command, name)
        assert (status, words in err) == (2, True), err
    assert "another template" in export([*command, "-t", "{n}"], "new.csv")[1]
    assert {path: path.read_bytes() for path in home.glob("*.*")} == before


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
async def test_a_full_disk_leaves_the_last_export(echoed, export, home, name):
    write_prompts(home / "in.jsonl", ["Hi", "x" * 30_000])
    command = await echoed("in.jsonl")
    assert export([*command, "--limit", 1], name)[0] == 0
    small_disk = ["sh", "-c", 'ulimit -f 16; exec "$@"', "sh"]
    ran = await streamsup(*command, "--export", home / name, wrapper=small_disk)
    assert ran.complains(1, "cannot write")
    assert (len(read_table(home / name)), list(home.glob(".*.tmp"))) == (2, [])


async def test_prompts_from_files_and_tokens_in_the_summary(serve, home):
    mock = await serve([usage(1000, 20), "Fine"], via="standalone")
    (home / "in.csv").write_text("text\none\ntwo\nthree\n")
    (home / "template.txt").write_text("Say {text}\n")
    (home / "system.txt").write_bytes(b"\xef\xbb\xbfBe\r\nbrief.\r\n")
    command = ["batch", home / "in.csv", "-o", home / "out.jsonl"]
    files = ["--template-file", home / "template.txt", "--system-file", home / "system.txt"]
    ran = await streamsup(*command, *files, "--limit", 2)
    assert ran.complains(0, "2 completed; 2,000 tokens in and 40 out")
    ran = await streamsup(*command, "-t", "Say {text}", "-s", "Be\nbrief.")
    assert ran.complains(0, "1,000 tokens in and 20 out; earlier answers took 2,000 tokens in")
    assert {request.json["messages"][0]["content"] for request in mock.requests} == {"Be\nbrief."}
