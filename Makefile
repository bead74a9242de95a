PYTHON ?= python3
BIN := .venv/bin
FOLDERS := kv pager runtime tools traces
DEVICE ?= cuda
BENCH ?= --vram 3GiB --ram 4GiB

.PHONY: demo test test-real test-gpu lint chromium

demo: .venv/.installed
	$(BIN)/woodstar run --ram 1GiB --temperature 0 --max-tokens 200 \
		-p "Why can a Mixture-of-Experts model run from disk? Answer in three sentences."

test: .venv/.installed-dev chromium
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-real: .venv/.installed-dev
	$(BIN)/pytest -m real --timeout 3600

test-gpu: .venv/.installed-dev
	$(BIN)/pytest --device $(DEVICE) tests/runtime/backends/test_torch.py \
		tests/runtime/engine/test_device.py
	$(BIN)/woodstar bench device --backend torch --device $(DEVICE) $(BENCH)

lint: .venv/.installed-dev .links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.links $(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed

# The live page's test drives the Chromium that is on the PATH.
chromium:
	@command -v chromium > /dev/null || command -v chromium-browser > /dev/null || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq --no-install-recommends chromium > /dev/null; \
	else echo "Install Chromium to run the live page's test, which is skipped without it."; fi

# mypy and import-linter cannot follow the package-dir mapping, so they read these links.
.links:
	mkdir -p $@/woodstar
	for folder in $(FOLDERS); do ln -s ../../$$folder $@/woodstar/$$folder; done
