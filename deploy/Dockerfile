# From the repository's root:  docker build -f deploy/Dockerfile -t weightship .
# With llama.cpp and Ollama, for recipes that have gguf:  --build-arg VARIANT=gguf
ARG VARIANT=plain

FROM python:3.11-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY flows flows
COPY tasks tasks
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.11-slim AS plain
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false \
    PREFECT_HOME=/cache/prefect \
    HF_HOME=/cache/huggingface \
    XDG_CACHE_HOME=/cache \
    XDG_DATA_HOME=/opt \
    USER=weightship

# No step needs a GPU, and the CPU build is several gigabytes smaller.
RUN pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY constraints.txt /tmp/
COPY --from=wheel /wheels /tmp/wheels
# MLflow needs boto3 for a server that keeps its artifacts in S3. Its version goes with botocore's.
# /cache is open to any user, so that a container can run as the owner of the shared disk.
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt \
        "$(echo /tmp/wheels/*.whl)[s3,sign,cluster,gguf,compressed,mlx,onnx,mlflow]" \
        "boto3==$(sed -n 's/^botocore==//p' /tmp/constraints.txt)" \
    && useradd --uid 1000 --create-home weightship \
    && install --directory --mode 1777 /cache

# --portable, since the image may run on another processor than the one that builds it.
FROM plain AS gguf-build
RUN apt-get update && apt-get install --yes --no-install-recommends cmake g++ make
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
RUN MAMBA_ROOT_PREFIX=/tmp/mamba weightship setup gguf --portable \
    && chmod -R a+rX /opt/weightship

FROM plain AS gguf
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=gguf-build /opt/weightship /opt/weightship

FROM ${VARIANT}
USER 1000
WORKDIR /tmp
CMD ["weightship", "--help"]
