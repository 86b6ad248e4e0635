# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t clique:0.1.0 .
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/clique && /opt/clique/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/clique /opt/clique
ENV PATH=/opt/clique/bin:$PATH
USER 7420:7420
CMD ["cliqued"]
