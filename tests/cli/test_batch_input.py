"""Input files as people save them. A dry run starts nothing, so these call `main` in process."""

import json

import pytest

CLEAN = [{"id": "a", "prompt": 'Say one, "two"'}, {"id": "b", "prompt": "Say thrée\nfour"}]
CSV = 'id,text\na,"one, ""two"""\nb,"thrée\nfour"\n'
JSONL = '{"id": "a", "text": "one, \\"two\\""}\n{"id": "b", "text": "thrée\\nfour"}\n'
ROWS = [json.loads(line) for line in JSONL.splitlines()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", 'sep=;\nid;text\na;one, "two"\nb;"thrée\nfour"'),
        ("tabs.tsv", 'id\ttext\na\tone, "two"\nb\t"thrée\nfour"\n'),
        ("blank.csv", "\n" + CSV.replace("\nb", "\n\n,\nb") + " ,\n"),
        ("title.csv", "Text,\nExported today, by Ann\n\n" + CSV),
        ("case.csv", CSV.replace("id,text", "ID, Text ")),
        ("spaced.csv", CSV.replace("id,text", '"id", "text"').replace(',"', ', "')),
        ("joined.csv", CSV.replace("\nb", "\nid,text\nb")),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("array.json", json.dumps(ROWS)),
        ("indented.json", "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("array.jsonl", json.dumps(ROWS, separators=("\n,", ":"))),
        ("declared.csv", '"sep=:"\nid:text\na:one, "two"\nb:"thrée\nfour"'),
        ("heading.csv", "Text\n\n" + CSV),
        ("nan.jsonl", JSONL.replace("}", ', "score": NaN}')),
        ("case.jsonl", JSONL.replace('"text"', '"Text"').replace('"id"', '"ID"')),
    ],
)
def test_gives_the_clean_files_result(rehearse, name, content):
    status, report, _ = rehearse(name, content)
    assert (status, report["rows"], report["first"]) == (0, 2, CLEAN)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("twice.csv", "id,text\na,x\nb,y\na,z\n", "line 2 and line 4 have the same id"),
        ("typo.csv", "id,texts\na,x\n", "did you mean 'texts'"),
        ("typo.jsonl", '{"texts": "x"}', "did you mean 'texts'"),
        ("value.csv", "id,kind,body\n1,text,x\n2,text,y\n", "unknown column 'text'"),
        ("cut.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("columns.csv", "text,Text\nx,y\n", "two columns named 'text'"),
        ("quote.csv", 'text\nfine\n"open\nswallowed\n', "line 3 has a stray quote"),
        ("latin.csv", CSV.encode("cp1252"), "not UTF-8 text; name what it is with --encoding"),
        ("wide.tsv", CSV.encode("utf-16"), "not UTF-8"),
        ("object.json", '{\n"text": "x"\n}', "one object on each line"),
        ("comma.json", '[\n{"text": "x"}\n{"text": "y"}\n]', "line 3 is not JSON"),
        ("two.json", '[{"text": "x"}]\n[{"text": "y"}]', "line 2 is not JSON"),
        ("same.json", '[{"id": 1, "text": "x"}, {"id": 1}]', "item 1 and item 2"),
        ("none.json", "[]", "no rows"),
        ("empty.csv", "id,text\n", "no rows"),
        ("sheet.xlsx", "PK", "save it again as .xlsx"),
        ("sheet.ods", "PK", "save it as"),
    ],
)
def test_names_the_cause(rehearse, name, content, words):
    status, report, err = rehearse(name, content)
    assert (status, report, len(err.splitlines())) == (2, None, 1)
    assert words in err


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8", "mac-roman"])
@pytest.mark.parametrize(("name", "content"), [("in.csv", CSV), ("in.jsonl", JSONL)])
def test_a_named_encoding(rehearse, name, content, encoding):
    assert rehearse(name, content.encode(encoding), "--encoding", encoding)[1]["first"] == CLEAN


def test_a_template_from_a_file(rehearse, tmp_path):
    file = tmp_path / "prompt.txt"
    from_file = ["in.csv", CSV, "--template-file", str(file)]
    file.write_bytes(b"\xef\xbb\xbfSay\r\n{text}\r\n")
    assert rehearse(*from_file, template=None) == rehearse("in.csv", CSV, template="Say\n{text}")
    assert "not both" in rehearse(*from_file)[2]
    for content, words in [(b"\n", "is empty"), ("{text}".encode("utf-16-le"), "not UTF-8")]:
        file.write_bytes(content)
        assert words in rehearse(*from_file, template=None)[2]


def test_an_invalid_schema_is_found(rehearse):
    status, _, err = rehearse("in.csv", CSV, "--schema", '{"type": "text"}')
    assert (status, "schema: " in err) == (2, True)
    rows = '{"prompt": "a", "schema": {"type": 5}}\n{"prompt": "b", "schema": {"type": "object"}}'
    status, report, err = rehearse("in.jsonl", rows, template=None)
    assert (status, report["to_send"], "line 1 has a bad schema" in err) == (1, 1, True)


def test_a_bad_row_gives_its_line(rehearse):
    status, report, err = rehearse("in.csv", 'n,text\n1,"a\nb"\n2,one, two\n3\n4,"x"y\n5,\n6,ok\n')
    assert (status, [row["id"] for row in report["first"]]) == (1, [1, 6])
    assert [line.split()[2] for line in err.splitlines()] == ["4", "5", "6", "7"]


@pytest.mark.parametrize(
    ("rows", "good"),
    [
        ("Hello, world,\nb,\n", ["Say b"]),
        ("1,000,\nb,\n", ["Say b"]),
        ("Hello, world,\nb,x,\n", ["Say b"]),
        ("a,x,\nb,,\n", ["Say a", "Say b"]),
    ],
)
def test_an_empty_cell_too_many_is_padding_only_if_every_row_has_it(rehearse, rows, good):
    status, report, _ = rehearse("in.csv", "text,note\n" + rows)
    assert (status, [row["prompt"] for row in report["first"]]) == (2 - len(good), good)


def test_templates_take_braces_odd_names_and_json_values(rehearse):
    row = '{"a.b c": [1, null], "key": 7}'
    _, report, _ = rehearse("in.jsonl", row, "--id-column", "key", template='{{"x": {a.b c}}}')
    assert report["first"] == [{"id": 7, "prompt": '{"x": [1, null]}'}]


def test_rows_that_are_not_requests_need_a_template(rehearse):
    assert "--template" in rehearse("in.jsonl", JSONL, template=None)[2]
    assert "--template" in rehearse("in.csv", CSV, template=None)[2]


@pytest.mark.parametrize(
    ("name", "head", "values"),
    [
        *(
            (name, "", ["first", "second", f"Text{mark} do not call", f"fourth{mark} fifth"])
            for name, marks in {"in.csv": ";|\t", "in.tsv": ",;|"}.items()
            for mark in marks
        ),
        ("in.csv", "", ["Text; do not call", "second; third", "text"]),
        ("in.csv", "sep=;\n", ["one, two", "Text, do not call", "three"]),
        ("in.csv", "\ufeffsep=|\r\n", ["one, two", "text;three", "four"]),
    ],
)
def test_the_first_line_that_can_be_the_header_is(rehearse, name, head, values):
    status, report, err = rehearse(name, head + "\n".join(["text", *values]))
    assert (status, report["rows"], err) == (0, len(values), "")
    assert [row["prompt"] for row in report["first"]] == [f"Say {value}" for value in values[:3]]


def test_a_later_header_hides_no_rows(rehearse):
    status, report, err = rehearse("in.csv", "text\nfirst\nText, do not call\nthird\n")
    assert (status, report["rows"], report["bad"]) == (1, 3, 1)
    assert "line 3" in err


def test_a_requests_other_keys_are_carried_along(rehearse):
    rows = [
        {"prompt": "a", "topic": "x", "label": 1, "model_answer": "y"},
        {"Prompt": "b", "SYSTEM": "s", "label": "l", "metadata": "m"},
    ]
    status, report, err = rehearse("in.json", json.dumps(rows), template=None)
    assert (status, report["first"]) == (
        0,
        [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b", "system": "s", "label": "l"}],
    )
    assert err.endswith("not sent: label, metadata, model_answer, topic\n")


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": ""}, "empty prompt"),
        ({"prompt": " \n", "system": "s"}, "empty prompt"),
        ({"messages": [{"role": "user", "content": []}]}, "empty prompt"),
        ({"prompt": None}, "either a prompt"),
        ({"prompt": "a", "temperature": 0}, "put it in params"),
        ({"prompt": "a", "sytem": "s"}, "did you mean 'system'"),
        ({"prompt": "a", "api_key": "k"}, "api_key"),
        ("a", "not a row"),
    ],
)
def test_a_row_that_would_get_a_wrong_answer_is_bad(rehearse, row, words):
    content = json.dumps([{"prompt": "fine"}, row, row])
    status, report, err = rehearse("in.json", content, template=None)
    assert (status, report["to_send"], report["bad"]) == (1, 1, 2)
    assert err.startswith("streamsup: item 2 ") and words in err
