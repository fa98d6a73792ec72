# Each target installs what it needs, at the versions in constraints.txt.
#   .venv         the Python of .python-version, with the `models` and `ray` extras
#   .venv-render  Python 3.13, the only version that Blender's bpy is built for
#   .venv-core    the newest Python, with no extra
BIN := .venv/bin
RENDER_BIN := .venv-render/bin
CORE_BIN := .venv-core/bin
PYTEST := pytest -n auto --maxprocesses 4 --dist loadfile
PIP_INSTALL := pip install --quiet --constraint constraints.txt
REQUIREMENTS := pyproject.toml constraints.txt

.PHONY: demo test test-fast lint benchmarks constraints

demo: .venv-render/has-render
	$(RENDER_BIN)/blenderobj demo

test: .venv/has-dev .venv-render/has-dev
	@sh scripts/system-packages reports
	$(BIN)/$(PYTEST) -m "not render"
	$(RENDER_BIN)/$(PYTEST) -m render

test-fast: .venv-core/has-dev
	$(CORE_BIN)/$(PYTEST) -m "not (slow or browser or network or render)"

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv-render/has-dev
	$(RENDER_BIN)/$(PIP_INSTALL) -e ".[models]"
	@sh scripts/system-packages reports
	$(RENDER_BIN)/python -m benchmarks

# Reinstall at the newest versions, and pin those.
constraints:
	sed -i.old '/^[^#]/d' constraints.txt && rm constraints.txt.old
	rm -rf .venv .venv-render
	$(MAKE) .venv/has-dev .venv-render/has-dev
	{ $(BIN)/pip freeze --exclude-editable; $(RENDER_BIN)/pip freeze --exclude-editable; } \
		| LC_ALL=C sort -uf >> constraints.txt

.venv/has-python: .python-version
	sh scripts/create-venv .venv "$$(cat .python-version)" "$(PYTHON)"
	@touch $@

.venv-render/has-python:
	sh scripts/create-venv .venv-render 3.13 "$(RENDER_PYTHON)"
	@touch $@

.venv-core/has-python:
	sh scripts/create-venv .venv-core 3.15 "$(CORE_PYTHON)"
	@touch $@

.venv/has-dev: $(REQUIREMENTS) .venv/has-python
	$(BIN)/$(PIP_INSTALL) -e ".[models,ray]" --group dev
	@touch $@

.venv-render/has-render: $(REQUIREMENTS) .venv-render/has-python
	$(RENDER_BIN)/$(PIP_INSTALL) -e ".[render]"
	@sh scripts/system-packages blender $(RENDER_BIN)/python
	@touch $@

.venv-render/has-dev: .venv-render/has-render
	$(RENDER_BIN)/$(PIP_INSTALL) -e ".[ray]" --group dev
	@touch $@

.venv-core/has-dev: $(REQUIREMENTS) .venv-core/has-python
	$(CORE_BIN)/$(PIP_INSTALL) -e . --group dev
	@touch $@
