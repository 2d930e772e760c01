PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := catalog cli kernels probes roofline server
# Those that torch pins: 3.6 for 2.11, 3.7 for 2.12 and 2.13, 3.8 for 2.14, and 3.9 for 2.15 and 2.16.
TRITONS ?= 3.6.0 3.7.1 3.8.0 3.9.0

.PHONY: accuracy engines gpu-proof install layers lint rehearse run test types FORCE

run: install
	@$(BIN)/python -m roofcast.cli.tour

test: lint types layers
	$(BIN)/pytest -n 2 --maxschedchunk 1

install: .venv/installed

.venv/planner: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e . nvidia-ml-py
	touch $@

# The torch that this machine's driver runs, unless TORCH names another. It is chosen afresh each time, and the file
# changes only if the choice has, so a new driver or card gets a new torch.
.venv/torch.txt: .venv/planner FORCE
	@$(if $(TORCH),echo '$(TORCH)',$(BIN)/python -m roofcast.probes.torch_builds) > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

.venv/installed: .venv/torch.txt pyproject.toml
	$(BIN)/pip install --quiet -r .venv/torch.txt
	$(BIN)/pip install --quiet -e ".[probe,dev]"
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

# FlashInfer and Humming for the CUDA that torch was built with, and the benchmarks' other peers.
engines: install
	cuda=$$($(BIN)/python -c "import torch; print('-cu' + torch.version.cuda[:2] if torch.version.cuda else '')") && \
		$(BIN)/pip install --quiet -e ".[engines$$cuda,peers]"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter name a package after its folder, so they see the checkout through links, laid out as it installs.
.venv/linked/roofcast:
	mkdir -p $@ && ln -s $(addprefix $(CURDIR)/,$(PACKAGES) package/*) $@

types: install .venv/linked/roofcast
	cd .venv/linked && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml roofcast

layers: install .venv/linked/roofcast
	cd .venv/linked && $(BIN)/lint-imports $(CURDIR)/pyproject.toml

# The CUDA path on three stand-in cards, with each Triton. FULL=1 adds a full probe of each.
rehearse: $(addprefix rehearse-triton-,$(TRITONS))

rehearse-triton-%: install
	test -d .venv/triton/$* || $(BIN)/pip install --quiet --no-deps --target .venv/triton/$* triton==$*
	PYTHONPATH=$(CURDIR)/.venv/triton/$* $(BIN)/pytest -n 2 tests/rehearsal -m "$(if $(FULL),,not full)"

# Refits the engine constants and their ranges, and rewrites the figures in the docs. It takes about five minutes.
accuracy: install
	$(BIN)/python benchmarks/accuracy/refit.py
	$(BIN)/python benchmarks/accuracy/techniques.py
	$(BIN)/python benchmarks/accuracy/golden.py

# On a card. It installs nothing if PROOF_PYTHON names a Python that has roofcast. STEPS picks some; OUT takes the results.
gpu-proof: $(if $(PROOF_PYTHON),,engines)
	$(or $(PROOF_PYTHON),$(BIN)/python) benchmarks/gpu_proof.py $(or $(OUT),gpu-proof) --only $(STEPS)
