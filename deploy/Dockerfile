# The static binary and nothing else:
#
#   cargo xtask dist
#   docker build --file deploy/Dockerfile --tag profiler:0.1.0 target/dist
#
# For arm64, add: --platform linux/arm64 --build-arg ARCH=aarch64
FROM scratch
ARG ARCH=x86_64
COPY profiler-*-${ARCH}-linux/profiler /profiler
COPY profiler-*-${ARCH}-linux/LICENSE-* /licenses/
EXPOSE 9742
ENTRYPOINT ["/profiler"]
CMD ["serve"]
