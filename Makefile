BIN := .venv/bin
ENGINE := $(BIN)/coverage-engine
INSTALLED := .venv/installed

.PHONY: install demo demo-live test test-long services services-stop test-services test-web lint test-install bench soak pins clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	scripts/make-venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: $(INSTALLED)
	@rm -f demo.db demo.db-*
	@printf '\n== 142 documents are due at 09:10 ==\n\n'
	@$(ENGINE) replay config/nordic/policy.toml config/nordic/events.jsonl --final --ledger demo.db
	@echo
	@$(ENGINE) history --policy nordic --ledger demo.db
	@echo
	@$(ENGINE) missing batch-0311 --revision 1 --ledger demo.db
	@printf '\n== New York departures around the blizzard of February 2013 ==\n\n'
	@$(ENGINE) replay config/flights/policy.toml config/flights/departures.csv --final --ledger demo.db
	@echo
	@$(ENGINE) history --policy flights --ledger demo.db
	@printf '\nNext: $(ENGINE) explain doc-138 --ledger demo.db\n'
	@printf 'For the dashboard, run $(ENGINE) serve --ledger demo.db and open http://127.0.0.1:8470/\n'

# Each pytest worker has one core, on which more threads would only spin.
test: $(INSTALLED)
	POLARS_MAX_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --quick -n auto --dist worksteal -q

test-long: $(INSTALLED)
	$(BIN)/pytest -n auto --dist worksteal -q

services: $(INSTALLED)
	$(BIN)/python scripts/services.py start

services-stop: $(INSTALLED)
	$(BIN)/python scripts/services.py stop

test-services: services
	$(BIN)/pytest -m services -q

test-web: $(INSTALLED)
	$(BIN)/pytest -m 'browser or fuzzing' -q

demo-live: $(INSTALLED)
	$(BIN)/python scripts/services.py start kafka
	$(BIN)/python -m scripts.demo_live

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src/coverage
	$(BIN)/lint-imports --no-cache

test-install: $(INSTALLED)
	scripts/check-install

bench: $(INSTALLED) .bench/flink/installed
	$(BIN)/python scripts/services.py start kafka
	$(BIN)/python -m benchmarks.side_by_side $(ARGS)
	$(BIN)/python -m benchmarks.kinds
	$(BIN)/python -m benchmarks.lifecycles
	$(BIN)/python -m benchmarks.live
	$(BIN)/python -m benchmarks.publishing
	$(BIN)/python -m benchmarks.auditing
	$(BIN)/python -m benchmarks.querying
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.scale

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

.bench/flink/installed:
	scripts/make-venv .bench/flink
	.bench/flink/bin/python -m pip install --quiet apache-flink==2.3.0
	touch $@

pins: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --extra dev --python-version 3.11 --no-header --no-annotate -o requirements.txt pyproject.toml

clean:
	rm -rf .venv .bench .services build dist src/*.egg-info *.egg-info demo*.db demo*.db-*
