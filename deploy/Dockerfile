# From the checkout: docker build -f deploy/Dockerfile -t vllm-qaic .
# SDK_IMAGE may name an image that holds the SDK in /opt/qti-aic. With none, this is the simulator.
ARG SDK_IMAGE=no-sdk

FROM debian:bookworm-slim AS no-sdk
RUN mkdir /opt/qti-aic

# hadolint ignore=DL3006
FROM ${SDK_IMAGE} AS sdk

FROM debian:bookworm-slim
# The SDK's runtime looks the group `qaic` up by its name, and its id must be the host's.
ARG QAIC_GID=1001
COPY deploy/versions.env /opt/vllm-qaic/
# The SDK's runtime links libpci and libudev.
# hadolint ignore=DL3008,SC1091
RUN . /opt/vllm-qaic/versions.env \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libnuma1 libpci3 libudev1 "python${PYTHON_VERSION}-venv" \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --non-unique --gid "$QAIC_GID" qaic \
    && useradd --create-home --uid 1000 --groups qaic vllm
COPY --from=sdk /opt/qti-aic /opt/qti-aic
COPY . /tmp/source
# An empty folder would count as an SDK.
RUN rmdir --ignore-fail-on-non-empty /opt/qti-aic \
    && /tmp/source/deploy/install.sh /opt/vllm-qaic \
    && rm -rf /tmp/source

USER 1000
WORKDIR /home/vllm
ENV PATH=/opt/vllm-qaic/bin:$PATH HOME=/home/vllm VLLM_NO_USAGE_STATS=1

# A model and its flags, to build its program into the image's cache.
ARG PRECOMPILE=""
# hadolint ignore=SC2086
RUN if [ -n "$PRECOMPILE" ]; then vllm-qaic compile $PRECOMPILE -o /tmp/program && rm -rf /tmp/program; fi

EXPOSE 8080
ENTRYPOINT ["vllm-qaic-entry"]
