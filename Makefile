PYTHON ?= python3
BIN := .venv/bin
SEED ?= 1
EVENTS ?= 10000
STEPS ?= 1000000
EPISODE ?= 0
FUZZ_SECONDS ?= 180
OUT ?= build/hardware
WHEEL_PYTHONS ?= 3.11 3.12 3.13 3.14
WHEEL_MACHINE ?= x86_64
RELEASED := 82fdb94
LOOPBACK_ONLY := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: setup demo test e2e soak stateful fuzz lint docs dashboards bench bench-slow hardware wheels

# The code is compiled as in an installation, so that the tests' processes start quickly.
setup: .venv/.installed
	@$(BIN)/python -m compileall -q src tests tools

.venv/.installed: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuwarden needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt --editable .
	touch $@

demo: setup
	$(BIN)/gpuwarden serve --demo

# Each file stays in one process, so that its servers and recordings are made once.
# Each HTTP client would parse the system's bundle of authorities, which no test needs.
test: setup
	SSL_CERT_FILE='$(CURDIR)/tests/rigs/unused_authority.crt' \
	  $(BIN)/pytest --numprocesses 3 --dist loadfile -m "not gpu"

e2e: setup
	printf '%s\n' kubernetes:rest slurm kubernetes:chart systemd install containers kubernetes:templates \
	  | xargs --max-procs 2 --max-args 1 tests/e2e/run

soak: setup
	PYTHONPATH=tests $(BIN)/python -m soak --seed $(SEED) --events $(EVENTS)

stateful: setup
	PYTHONPATH=tests $(BIN)/python -m stateful --seed $(SEED) --steps $(STEPS) --episode $(EPISODE)

fuzz: setup
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement tests/fuzz/requirements.txt
	PYTHONPATH=tests $(BIN)/python -m fuzz --seconds $(FUZZ_SECONDS)

# No setup, since the machine may have no network. LOAD reaches the shell as it was typed.
unexport LOAD
hardware: export HARDWARE_LOAD := $(value LOAD)
hardware:
	PYTHON='$(PYTHON)' tools/hardware/run check --out '$(OUT)' --load "$$HARDWARE_LOAD" \
	  $(if $(filter-out 0,$(ANONYMIZE)),--anonymize) $(OPTIONS)

wheels: setup
	rm -rf .wheels
	for version in $(WHEEL_PYTHONS); do \
	  $(BIN)/pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
	    --python-version $$version --dest .wheels/$$version \
	    --platform manylinux2014_$(WHEEL_MACHINE) --platform manylinux_2_28_$(WHEEL_MACHINE) \
	    --constraint requirements-dev.txt --requirement tools/hardware/requirements.txt || exit; \
	done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python tools/metrics_page.py docs/metrics.md

dashboards: setup
	PYTHONPATH=tools $(BIN)/python -m dashboards src/gpuwarden/assets/dashboards

bench bench-slow: export PYTHONPATH := tests

# The released commit has dependencies that .venv lacks.
bench: setup .bench/.installed
	released=$$(mktemp -d) && trap 'rm -rf "$$released"' EXIT && \
	git archive $(RELEASED) | tar -x -C "$$released" && \
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target "$$released/src" \
	  httptools==0.9.0 lightkube==1.0.2 lightkube-models==1.37.0.8 && \
	$(BIN)/python -m compileall -q "$$released/src" "$$released/tests" || exit; \
	status=0; \
	$(BIN)/python benchmarks/cycle.py "$$released" || status=1; \
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/peers.py "$$released" .bench/bin/nvitop-exporter || status=1; \
	$(LOOPBACK_ONLY) $(BIN)/python benchmarks/driver.py "$$released" && exit $$status

bench-slow: setup
	status=0; \
	for each in reset job_series web_load billing usage_dashboard usage_store; do \
	  $(BIN)/python benchmarks/$$each.py || status=1; done; \
	exit $$status

.bench/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .bench
	.bench/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
