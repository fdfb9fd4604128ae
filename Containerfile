# For GPUs, pass --build-arg BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04, which has NVRTC and cuBLASLt.
# The binary is the same, and otherwise needs only glibc and libstdc++ from the base.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked && cp target/release/rouse /rouse

# To skip the build, pass --build-context binary=FOLDER, with these two files in FOLDER.
FROM scratch AS binary
COPY --from=build /rouse /etc/ssl/certs/ca-certificates.crt /

FROM ${BASE}
COPY --from=binary /ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=binary /rouse /usr/local/bin/rouse
# Numeric, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/rouse"]
