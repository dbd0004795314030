# Each target sets up its own virtual environment. Only Python 3.10 or later is needed.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv

# Python compiles the few modules that are imported, once, in place of pip compiling them all.
INSTALL := -m pip install --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check-install fuzz sanitize lint clean

demo: $(DEMO)/installed
	$(DEMO)/bin/python -m popcnn.demo --overwrite

# The workers fill the cores, so NumPy and PyTorch get one thread each.
test: $(DEV)/installed
	OMP_NUM_THREADS=1 $(DEV)/bin/python -m pytest --numprocesses auto --maxprocesses 8 \
		--dist worksteal $(ARGS)

# Builds the sdist and the wheel, and uses them as a stranger would.
check-install: $(DEV)/installed
	$(DEV)/bin/python .ci/check_install.py $(PYTHON)

fuzz: $(DEV)/installed
	$(DEV)/bin/python $(INSTALL) --quiet --group fuzz
	$(DEV)/bin/python -m tests.fuzz $(ARGS)

# Needs a GPU, and compute-sanitizer from NVIDIA's toolkit.
sanitize: $(DEV)/installed
	for tool in memcheck racecheck; do \
		POPCNN_REQUIRE_GPU=1 compute-sanitizer --tool $$tool --error-exitcode 1 --target-processes all \
			$(DEV)/bin/python -m pytest --numprocesses auto --maxprocesses 8 \
			-m gpu tests/backends/cuda/kernels tests/vision tests/integer/cuda \
			-k "random or whole_words or greedy or to_the_bit or awkward_networks" || exit; \
	done

lint: $(DEV)/installed
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

clean:
	rm -rf $(DEMO) $(DEV) demo.png

$(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/python $(INSTALL) --quiet --editable .
	touch $@

# With the cuda extra, since the tests compile the CUDA kernels even where there is no GPU.
$(DEV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/python $(INSTALL) --quiet "pip>=25.1"
	$(DEV)/bin/python $(INSTALL) --editable ".[cuda]" --group dev
	touch $@
