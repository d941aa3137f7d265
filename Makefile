BIN := .venv/bin
READY := .venv/.ready
# Jupyter refuses to start as root unless told to, and containers often have no other user.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
# The tests run side by side, where BLAS's own threads would only get in each other's way.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: lab test lint notebooks docs bench conformance image

lab: $(READY)
	$(BIN)/jupyter lab $(AS_ROOT) $(LAB_OPTIONS) notebooks/00-tour.ipynb

test: $(READY)
	$(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 4 tests
	$(ONE_THREAD) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadscope --nbval notebooks/

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(READY)
	$(BIN)/python tools/refresh_notebooks.py notebooks/*.ipynb

docs: $(READY)
	$(BIN)/python -m tools.api_docs
	$(BIN)/python -m tools.nki_api
	$(BIN)/python -m tools.latency_docs
	$(BIN)/python -m tools.modelled_docs
	$(BIN)/python -m tools.rule_docs

bench: $(READY)
	$(BIN)/pip install -q -e '.[bench]'
	for script in $(filter-out %/compare.py,$(wildcard benchmarks/*.py)); do \
		$(BIN)/python $$script || exit; \
	done

conformance: $(READY)
	$(BIN)/python tools/conformance.py

image: $(READY)
	$(ONE_THREAD) $(BIN)/python tools/check_image.py

$(READY): pyproject.toml
	python=$$(sh tools/find_python.sh $(PYTHON)) && "$$python" -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
