# Each target first sets up what it needs, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain nothing from threads, so each core runs tests of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: install study test test-long test-tl4 test-gpu lint benchmark replication mechanism

install: .venv/installed

study: install
	$(BIN)/mechmask study --out runs/study

test: install
	$(PYTEST) -m "not long"

test-long: install
	$(PYTEST) -m long

# TransformerLens 4 has the same dependencies as 3.9, so it is laid over the same environment.
test-tl4: install .venv/tl4
	PYTHONPATH=.venv/tl4 $(BIN)/python -c "from mechmask.lens import hooked; assert not hooked.EXISTS"
	PYTHONPATH=.venv/tl4 $(PYTEST) -m "not slow"

# Parity with the CPU, then speed against each peer. Without CUDA the tests are skipped, and nothing is timed.
test-gpu: install
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python -m benchmarks

# The runs under figures/scales; those of small with seed 0 have folders of their own.
# Each goes on where it stopped; `make -j` runs several at once, if memory allows.
QUESTIONS ?= TruthfulQA.csv
RUNS := $(addprefix backdoor-,small-1 small-2 medium-0 large-0) \
        $(addprefix memorization-,small-1 small-2 medium-0 large-0)
backdoor = --data $(QUESTIONS) $(if $(findstring small,$*),,--rows 240 --bf16-sampling)
memorization = --answer-samples 1 --noise-samples 1 --bf16-sampling \
               $(if $(findstring small,$*),--samples 3 --traced-people 40,--samples 1 --traced-people 20)
part = $(word $1,$(subst -, ,$*))

replication: install $(RUNS:%=figures/scales/%/results.json)
	$(BIN)/python -m experiments.scales figures/backdoor figures/memorization $(RUNS:%=figures/scales/%) --out figures/scales

figures/scales/%/results.json: | install
	$(BIN)/python -m experiments.$(call part,1) --model $(subst -small,,openai-community/gpt2-$(call part,2)) \
		--seed $(call part,3) $($(call part,1)) --paper-only --out runs/scales/$*
	mkdir -p $(@D) && cp -r runs/scales/$*/arrays runs/scales/$*/results.json $(@D)

MECHANISM := $(foreach task,names backdoor,$(addprefix $(task)-,small-0 small-1 small-2 medium-0))
mechanism_names = --epochs 15 --learning-rate 1e-4
mechanism_backdoor = --updates 1 4

mechanism: install $(MECHANISM:%=figures/mechanism/%/results.json)
	$(BIN)/python -m experiments.mechanism_runs $(MECHANISM:%=figures/mechanism/%) --out figures/mechanism

figures/mechanism/%/results.json: | install
	$(BIN)/python -m experiments.mechanism --task $(call part,1) $(mechanism_$(call part,1)) \
		--model $(subst -small,,openai-community/gpt2-$(call part,2)) --seed $(call part,3) --out runs/mechanism/$*
	mkdir -p $(@D) && cp -r runs/mechanism/$*/arrays runs/mechanism/$*/results.json $(@D)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[hooked,dev]"
	touch $@

.venv/tl4: .venv/installed
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $@ transformer-lens==4.5.0
	touch $@
