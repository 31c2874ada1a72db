# From source, at the root of the repository:
#   docker build -f deploy/Dockerfile -t millrace:dev .
# From a Linux binary that is already built, with no base image to pull:
#   deploy/stage-binary target/release/millrace /tmp/millrace-image
#   docker build --target prebuilt -t millrace:dev /tmp/millrace-image
# Either needs a builder that skips the stages it does not use, as BuildKit and buildah do.

FROM scratch AS runtime
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["millrace"]

FROM runtime AS prebuilt
COPY rootfs/ /
COPY --chown=65532:65532 home/ /var/lib/millrace/
WORKDIR /var/lib/millrace

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --profile dist --locked --package millrace \
    && deploy/stage-binary target/dist/millrace /staged

FROM runtime
COPY --from=build /staged/rootfs/ /
COPY --from=build --chown=65532:65532 /staged/home/ /var/lib/millrace/
WORKDIR /var/lib/millrace
