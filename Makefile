PYTHON ?= python3
VENV ?= .venv
EXTRAS_VENV ?= .venv-extras
LOWEST_VENV ?= .venv-lowest
EXTRAS = crafter,dev,dmc,envpool,envs,games,gymnax,hub,lerobot,memory-maze,metaworld,minihack,offline,onnx,pusht,ray,report,sweep,tables,tensorboard,video,xland
# What `make test-lowest` installs, and the tests that train and use each of those packages.
LOWEST_EXTRAS = hub lerobot onnx report tables tensorboard video
LOWEST_TESTS = \
	tests/test_matrix.py::test_it_trains_resumes_evaluates_exports_and_acts \
	tests/cli/test_import.py::test_parquet_gives_the_same \
	tests/cli/test_import.py::test_d4rls_layout_is_mended_and_a_bad_episode_is_named \
	tests/cli/test_report.py::test_names_stay_text_and_only_final_scores_are_averaged \
	tests/engine/test_trainer.py::test_tensorboard_has_the_same_curve_across_a_resume \
	tests/engine/test_uploads.py::test_the_hub_gets_a_checkpoint_that_load_policy_opens \
	tests/engine/test_uploads.py::test_wandb_gets_an_artifact \
	tests/loading/test_lerobot.py::test_cloning_fetches_from_the_hub_and_leaves_its_progress_bars_as_they_were \
	tests/loading/test_lerobot.py::test_what_was_fetched_is_read_offline \
	tests/loading/test_lerobot_depth.py \
	tests/methods/video/test_model.py::test_dino_features_are_the_patch_tokens_of_the_real_model \
	tests/settings/test_gin_text.py \
	"tests/test_onnx.py::test_over_twenty_episodes_and_past_the_context[ppo]" \
	"tests/test_onnx.py::test_over_twenty_episodes_and_past_the_context[transformer]"
# Two test processes at a time, each with one thread. Their many children need cached bytecode.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(1)/bin/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-extras test-simulated test-lowest test-gpu lint reference

demo: $(VENV)/.installed
	$(VENV)/bin/amago-like train --config meta_frozen_lake --seed 0 --target-score 4.5

test: $(VENV)/.installed
	$(call PYTEST,$(VENV)) -m "not extras and not gpu and not simulated"

test-extras: $(EXTRAS_VENV)/.installed
	$(call PYTEST,$(EXTRAS_VENV)) -m "extras and not gpu"

test-simulated: $(VENV)/.installed
	PYTHONPATH=$(CURDIR)/tests/simulated_cuda/startup \
		$(call PYTEST,$(VENV)) -m "(gpu or simulated) and not real_card"

test-lowest: $(LOWEST_VENV)/.installed
	$(call PYTEST,$(LOWEST_VENV)) $(LOWEST_TESTS)

test-gpu: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -q -m gpu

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
		-e '.[$(EXTRAS)]' 'minari[create]' gym ipykernel ipywidgets nbclient
	touch $@

# The lowest version that pyproject.toml allows of each package. That torch is a CUDA build of 5 GB.
$(LOWEST_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	$(LOWEST_VENV)/bin/pip install -q -c constraints.txt pytest pytest-timeout pytest-xdist uv
	$(LOWEST_VENV)/bin/uv pip install -q --no-cache --system-certs --python $(LOWEST_VENV)/bin/python \
		--resolution lowest-direct -r pyproject.toml $(addprefix --extra ,$(LOWEST_EXTRAS))
	touch $@
