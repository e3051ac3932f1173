PYTHON ?= python3
BIN := .venv/bin
export DO_NOT_TRACK := 1
export PREFECT_SERVER_ANALYTICS_ENABLED := false

.PHONY: install vllm demo test quick smoke oldest lint bench sweep schema

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Older servers' transformers, in front of the main environment's torch. Its Trainer imports any
# datasets that it finds, and the main one needs a newer huggingface_hub.
.venv/transformers-4/installed: .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "transformers==4.57.*"
	$(@D)/bin/pip install --quiet --no-deps "datasets==4.4.*"
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	touch $@

# Programs that only tests run. MLflow's server wants an older pyarrow, and Prefect would load its
# Kubernetes worker at every start.
.venv/servers/installed: .venv/installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/pip install --quiet --no-warn-conflicts \
		mlflow==3.19.0 prefect-kubernetes==0.8.1 kubernetes-validate==1.37.0
	touch $@

# transformers and accelerate act otherwise where DeepSpeed is installed.
.venv/deepspeed/installed: .venv/installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	DS_ACCELERATOR=cpu $(@D)/bin/pip install --quiet deepspeed==0.20.4
	touch $@

# vLLM for the CPU, in which tests serve releases. It is cached outside the checkout.
vllm: install
	.ci/vllm/build $(BIN)/python

demo: install
	$(BIN)/python examples/demo.py

test: install .venv/transformers-4/installed .venv/servers/installed .venv/deepspeed/installed
	DEEPSPEED_PYTHON="$(CURDIR)/.venv/deepspeed/bin/python" \
	TRANSFORMERS_4_PYTHON="$(CURDIR)/.venv/transformers-4/bin/python" \
	SERVERS_PYTHON="$(CURDIR)/.venv/servers/bin/python" \
		$(BIN)/pytest -n 2 --dist loadgroup -ra $(PYTEST_ARGS)

quick: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow" $(PYTEST_ARGS)

# A few files of each package, listed in tests/smoke.txt.
smoke: install
	$(BIN)/pytest -n 2 --dist loadgroup @tests/smoke.txt $(PYTEST_ARGS)

# The quick tests, with every library that pyproject.toml names at its lower bound.
oldest:
	$(PYTHON) -m venv .venv/oldest
	sed -nE '/setuptools/d; s/.*"([A-Za-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .venv/oldest.txt
	.venv/oldest/bin/pip install --quiet --constraint .venv/oldest.txt --editable ".[dev]"
	.venv/oldest/bin/pytest -n 2 --dist loadgroup -m "not slow" $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.release $(BENCH_ARGS)

# Goes on from the stored results. SWEEP_ARGS="--again all" runs every case anew.
sweep: install
	$(BIN)/python -m benchmarks.sweep $(SWEEP_ARGS)

schema: install
	$(BIN)/python -m weightship.recipe.schema > docs/recipe.schema.json
