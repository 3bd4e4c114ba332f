# docs/gpu-check.md describes these targets and their variables.
.PHONY: gpu-check gpu-check-join gpu-wheels

DEVICE = cuda
WHEELS_PYTHON = 3.12
# A checkout that has the wheels and no environment is on an offline machine, whose own Python must do.
OFFLINE := $(if $(wildcard .venv/installed),,$(wildcard .wheels/*.whl))
GPU_CHECK = $(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(if $(OUT),--out "$(OUT)")

gpu-check: $(if $(OFFLINE),,setup)
	$(GPU_CHECK) --device $(DEVICE) $(if $(PARTS),--parts $(PARTS)) $(if $(SWITCHES),--switches $(SWITCHES)) \
		$(if $(KERNELBENCH),--kernelbench "$(KERNELBENCH)")

gpu-check-join: $(if $(OFFLINE),,setup)
	$(GPU_CHECK) --join $(REPORTS)

gpu-wheels: setup
	$(BIN)/python -m benchmarks.gpu_check.wheels --python $(WHEELS_PYTHON) $(ARGS)
