PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# Without an NVIDIA driver, any torch will do, and the pin lets pip take a CPU build where one is on offer.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)

.PHONY: accuracy gpu-proof run test install lint types layers

run: install
	@$(BIN)/python -m roofcast.cli.tour

test: lint types layers
	$(BIN)/pytest -n 2 --maxschedchunk 1

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[probe,dev]"
	$(BIN)/python -m compileall -q catalog cli kernels probes roofline
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy names a package after its folder, so it sees the checkout through a link called roofcast.
types: install
	mkdir -p .venv/types && ln -sfn $(CURDIR) .venv/types/roofcast
	cd .venv/types && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml \
		$(addprefix roofcast/,catalog cli kernels probes roofline)

# Refits the engine constants and their ranges, and rewrites the figures in the docs. It takes a few minutes.
accuracy: install
	$(BIN)/python benchmarks/accuracy/refit.py
	$(BIN)/python benchmarks/accuracy/techniques.py

# On a card. It installs nothing if PROOF_PYTHON names a Python that has roofcast. STEPS picks some; OUT takes the results.
gpu-proof: $(if $(PROOF_PYTHON),,install)
	$(or $(PROOF_PYTHON),$(BIN)/python) benchmarks/gpu_proof.py $(or $(OUT),gpu-proof) --only $(STEPS)

layers: install
	$(BIN)/lint-imports
