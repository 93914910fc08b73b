# From the repository's root: docker build -f cluster/Dockerfile -t REGISTRY/raypool:0.1.0 .
# vLLM's own image has its CUDA libraries, and the compilers that it needs at run time.
FROM vllm/vllm-openai:v0.35.0

# Ray's launcher and autoscaler use ssh, rsync and the clouds' clients; KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raypool
COPY pyproject.toml README.md LICENSE ./
COPY raypool raypool
RUN python3 -m pip install --no-cache-dir . boto3 google-api-python-client \
    && rm -r raypool
COPY configs configs

ENTRYPOINT []
CMD ["raypool", "--help"]
