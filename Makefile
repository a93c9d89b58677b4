PYTHON ?= python3
VENV ?= .venv
BENCH := .cache/bench
LITELLM := .cache/litellm
GATEWAYS := .cache/gateways
CLIENTS := .cache/clients

.PHONY: demo demo-cluster test test-real test-systemd test-clients test-python-clients
.PHONY: bytecode lint bench faults simulate soak fuzz

demo: $(VENV)/.installed
	@$(VENV)/bin/streamsup demo

demo-cluster: $(VENV)/.installed-cluster
	@$(VENV)/bin/streamsup demo --cluster

# Three workers suit two cores, as about half of the tests' time is spent waiting on real clocks.
test: $(VENV)/.installed-test bytecode
	$(VENV)/bin/pytest -n 3 --dist worksteal

# A real model, real third-party clients, systemd's tools, and the slow tests.
test-real: $(VENV)/.installed-test $(VENV)/.installed-real bytecode
	$(VENV)/bin/pytest -n 2 --dist worksteal -m real

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile it all.
bytecode: | $(VENV)/bin/python
	@$(VENV)/bin/python -m compileall -q supervisor

# The units and the manual's commands, under a real systemd in a virtual machine.
test-systemd: $(VENV)/.installed-test .cache/systemd/disk.img
	$(VENV)/bin/pytest -v tests/systemd/checks.py

.cache/systemd/disk.img: tests/systemd/build-image.sh
	mkdir -p $(@D)
	$(if $(filter 0,$(shell id -u)),,sudo) tests/systemd/build-image.sh $(@D)

# Third-party clients, in a network namespace that has only loopback. Half of them need Node.js.
ISOLATED := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) \
	sh -c 'ip link set lo up && exec "$$@"' -
PYTHON_CLIENTS := $(VENV)/.installed-test $(CLIENTS)/libraries/.installed $(CLIENTS)/aider/.installed

test-clients: $(PYTHON_CLIENTS) $(CLIENTS)/node/.installed
	$(ISOLATED) $(VENV)/bin/pytest -n 2 -m clients tests/clients

test-python-clients: $(PYTHON_CLIENTS)
	$(ISOLATED) $(VENV)/bin/pytest -n 2 -m 'clients and not node' tests/clients

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The peers are third-party code too. They also get none of the environment.
MEASURE := $(ISOLATED) env -i PATH="$$PATH" ROUNDS=$(ROUNDS) CROWD=$(CROWD) $(BENCH)/bin/python -m

# ONLY="burst paced" picks scenarios, and AGAINST=main compares with a git revision instead of
# the peers. Run these with nothing else busy.
bench: $(BENCH)/.installed $(if $(AGAINST),,$(LITELLM)/.installed $(GATEWAYS)/.installed)
	$(MEASURE) bench $(if $(AGAINST),--against '$(AGAINST)') $(ONLY)

faults: $(BENCH)/.installed $(LITELLM)/.installed $(GATEWAYS)/.installed
	$(MEASURE) bench.faults
	$(MEASURE) bench.queue_faults

# A count, or a range such as SEEDS=17-17 to play one again.
SEEDS ?= 10000
simulate: $(VENV)/.installed-test
	$(VENV)/bin/python -m tests.simulation.run $(SEEDS)

STREAMS ?= 100000
soak: $(VENV)/.installed-test
	$(VENV)/bin/python -m tests.soak.run $(STREAMS)
	$(VENV)/bin/python -m tests.cluster.ordeal 1 10

SECONDS ?= 120
fuzz: $(VENV)/.installed-fuzz
	$(VENV)/bin/python -m tests.fuzz.run $(SECONDS)

$(VENV)/bin/python $(BENCH)/bin/python $(LITELLM)/bin/python $(GATEWAYS)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	@touch $@

# Hypercorn is for AGAINST, as older revisions serve with it.
$(BENCH)/.installed: pyproject.toml | $(BENCH)/bin/python
	$(BENCH)/bin/pip install --quiet --upgrade --editable '.[cluster,http,otel]' \
		aiohttp anthropic 'hypercorn<0.19' llm openai orjson psutil trustme uvloop
	@touch $@

$(GATEWAYS)/.installed: | $(GATEWAYS)/bin/python
	$(GATEWAYS)/bin/pip install --quiet tensorzero==2026.6.0 vllm-router
	@touch $@

$(LITELLM)/.installed: | $(LITELLM)/bin/python
	$(LITELLM)/bin/pip install --quiet 'litellm[proxy]'
	@touch $@

# aider pins all that it depends on, so it cannot share the libraries' environment.
$(CLIENTS)/%/.installed: tests/clients/%.txt | $(VENV)/bin/uv
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(@D)
	$(VENV)/bin/uv pip install --quiet --python $(@D) --requirements $<
	@touch $@

$(VENV)/bin/uv: | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet uv

$(CLIENTS)/node/.installed: tests/clients/package.json
	install -D -m 644 $< $(@D)/package.json
	npm install --prefix $(@D) --silent --ignore-scripts --no-package-lock --no-audit --no-fund
	@touch $@
