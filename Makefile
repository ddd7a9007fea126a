PYTHON ?= python3
VENV ?= .venv
EXTRAS_VENV ?= .venv-extras
EXTRAS = crafter,dev,dmc,envpool,envs,gymnax,hub,lerobot,memory-maze,metaworld,minihack,offline,onnx,pusht,ray,report,sweep,tables,tensorboard,video,xland
# Two test processes at a time, each with one thread. Their many children need cached bytecode.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(1)/bin/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-extras test-graphs test-gpu lint reference

demo: $(VENV)/.installed
	$(VENV)/bin/amago-like train --config meta_frozen_lake --seed 0 --target-score 4.5

test: $(VENV)/.installed
	$(call PYTEST,$(VENV)) -m "not extras and not gpu and not graphs"

test-extras: $(EXTRAS_VENV)/.installed
	$(call PYTEST,$(EXTRAS_VENV)) -m "extras and not gpu"

test-graphs: $(VENV)/.installed
	$(call PYTEST,$(VENV)) -m "graphs and not gpu"

test-gpu: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -q -m "gpu or graphs"

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

reference: $(VENV)/.installed
	$(VENV)/bin/python docs/make_reference.py

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# Apart from the first, because MiniHack and Meta-World hold Gymnasium and MuJoCo back.
$(EXTRAS_VENV)/.installed: pyproject.toml constraints.txt constraints-extras.txt
	$(PYTHON) -m venv $(EXTRAS_VENV)
	$(EXTRAS_VENV)/bin/pip install -q --no-compile -c constraints-extras.txt \
		-e '.[$(EXTRAS)]' 'minari[create]' gym ipykernel nbclient
	touch $@
