# Not built or run by this project's CI, which has no container engine.
FROM python:3.12-slim
WORKDIR /build
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint requirements.txt . && useradd --create-home coverage
USER coverage
WORKDIR /home/coverage
ENTRYPOINT ["coverage-engine"]
