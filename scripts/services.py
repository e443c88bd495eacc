"""Starts and stops a one-node Apache Kafka, a PostgreSQL and a PgBouncer on loopback, for tests, demos and benchmarks.

Usage: services.py start|stop [kafka|postgres|pgbouncer]. Needs Java 17, Maven and the last two's programs.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KAFKA_VERSION = "4.2.0"
KAFKA_PORT = int(os.environ.get("SERVICES_KAFKA_PORT", "19092"))
POSTGRES_PORT = int(os.environ.get("SERVICES_POSTGRES_PORT", "15432"))
BROKERS = f"127.0.0.1:{KAFKA_PORT}"
SECURED_BROKERS = f"127.0.0.1:{KAFKA_PORT + 2}"  # the same broker, behind TLS and SCRAM
KAFKA_USER, KAFKA_PASSWORD = "coverage", "for-loopback-only"
KAFKA_RESTRICTED_USER = "restricted"  # it may do only what an ACL allows
POSTGRES = f"postgresql://coverage@127.0.0.1:{POSTGRES_PORT}"
PGBOUNCER_PORT = POSTGRES_PORT + 1
PGBOUNCER = f"postgresql://coverage@127.0.0.1:{PGBOUNCER_PORT}"  # the same server, pooled in transaction mode
# PostgreSQL refuses to run as root, and its own user may not be able to reach the checkout.
DATA = Path(tempfile.gettempdir()) / f"coverage-services-{os.getuid()}-{zlib.crc32(bytes(ROOT)):08x}"
CERTIFICATE = DATA / "kafka" / "certificate.pem"


def resolve_jars(name: str, *artifacts: str) -> Path:
    """Return a directory that holds the Maven `artifacts` and their dependencies, downloading them once."""
    directory = ROOT / ".services" / name
    if not (directory / "resolved").exists():
        directory.mkdir(parents=True, exist_ok=True)
        dependency = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
        dependencies = "".join(dependency.format(*artifact.split(":")) for artifact in artifacts)
        (directory / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>jars</artifactId>"
            f"<version>1</version><dependencies>{dependencies}</dependencies></project>"
        )
        copy = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        subprocess.run(["mvn", "-q", "-B", copy, "-DoutputDirectory=jars"], cwd=directory, check=True)
        (directory / "resolved").touch()
    return directory / "jars"


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _wait_for_port(port: int, expect_open: bool, log: Path) -> None:
    deadline = time.monotonic() + 120
    while is_port_open(port) != expect_open:
        if time.monotonic() > deadline:
            raise SystemExit(f"Port {port} did not {'open' if expect_open else 'close'}. See {log}.")
        time.sleep(0.1)


def _create_certificate(keystore: Path) -> None:
    store = ["-alias", "broker", "-keystore", keystore, "-storepass", KAFKA_PASSWORD]
    key = ["-genkeypair", "-keyalg", "EC", "-dname", "CN=broker", "-ext", "SAN=IP:127.0.0.1", "-validity", "3650"]
    for action in (key, ["-exportcert", "-rfc", "-file", keystore.with_name(CERTIFICATE.name)]):
        subprocess.run(["keytool", *action, *store], capture_output=True, check=True)


def start_kafka(name: str = "kafka", port: int = KAFKA_PORT, cluster_id: str = "Y292ZXJhZ2UtZW5naW5lIQ") -> None:
    """Start a broker that listens on `port` and the next two ports, with its data in the directory `name`."""
    if is_port_open(port):
        return
    libraries = resolve_jars("kafka", f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")
    java = ["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{libraries}/*"]
    directory = DATA / name
    directory.mkdir(parents=True, exist_ok=True)
    controller = f"127.0.0.1:{port + 1}"
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://127.0.0.1:{port},SASL_SSL://127.0.0.1:{port + 2},CONTROLLER://{controller}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": f"User:ANONYMOUS;User:{KAFKA_USER}",
        "ssl.keystore.location": directory / "keystore",
        "ssl.keystore.password": KAFKA_PASSWORD,
        "log.dirs": directory / "data",
        "auto.create.topics.enable": "false",
        "log.retention.ms": -1,  # the examples have old timestamps
        "log.cleaner.backoff.ms": 500,
        "broker.session.timeout.ms": 4000,
        "broker.heartbeat.interval.ms": 500,
        "offsets.topic.num.partitions": 1,
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
    }
    properties, log = directory / "server.properties", directory / "log"
    properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    with log.open("a") as output:
        if not (directory / "data").exists():
            _create_certificate(directory / "keystore")
            arguments = ["format", "--cluster-id", cluster_id, "--config", properties]
            for user in (KAFKA_USER, KAFKA_RESTRICTED_USER):
                arguments += ["--add-scram", f"SCRAM-SHA-512=[name={user},password={KAFKA_PASSWORD}]"]
            subprocess.run([*java, "kafka.tools.StorageTool", *arguments], stdout=output, stderr=output, check=True)
        broker = subprocess.Popen(
            [*java, "kafka.Kafka", properties],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    (directory / "pid").write_text(str(broker.pid))
    _wait_for_port(port, True, log)


def stop_kafka(name: str = "kafka", port: int = KAFKA_PORT) -> None:
    pid = DATA / name / "pid"
    if pid.exists() and is_port_open(port):
        os.kill(int(pid.read_text()), signal.SIGTERM)
        for listener_port in range(port, port + 3):
            _wait_for_port(listener_port, False, pid.with_name("log"))
        time.sleep(0.5)  # the broker unlocks its data directory just after closing its ports


@contextmanager
def run_second_kafka() -> Iterator[str]:
    """Run another cluster for the length of the block, and yield its address."""
    name, port = "second-kafka", KAFKA_PORT + 4
    start_kafka(name, port, cluster_id="c2Vjb25kLWNsdXN0ZXIhIQ")
    try:
        yield f"127.0.0.1:{port}"
    finally:
        stop_kafka(name, port)


def _run_postgres_program(program: str, *arguments: object) -> None:
    executable = shutil.which(program) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"), default=None)
    if executable is None:
        raise SystemExit(f"PostgreSQL's {program} was not found. Install the server, or put it on the PATH.")
    user = "nobody" if os.getuid() == 0 else None
    directory = DATA / "postgres"
    directory.mkdir(parents=True, exist_ok=True)
    if user:
        shutil.chown(directory, user)
    command = [executable, "-D", directory / "data", *map(str, arguments)]
    subprocess.run(command, user=user, cwd=directory, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)


def start_postgres() -> None:
    if is_port_open(POSTGRES_PORT):
        return
    if not (DATA / "postgres" / "data").exists():
        _run_postgres_program(
            "initdb", "--username=coverage", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )
    options = f"-p {POSTGRES_PORT} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
    _run_postgres_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)


def stop_postgres(mode: str = "fast") -> None:
    if is_port_open(POSTGRES_PORT):
        _run_postgres_program("pg_ctl", "stop", "--wait", f"--mode={mode}")


def start_pgbouncer() -> None:
    if is_port_open(PGBOUNCER_PORT):
        return
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    if program is None:
        raise SystemExit("pgbouncer was not found. Install it, or put it on the PATH.")
    directory = DATA / "pgbouncer"
    directory.mkdir(parents=True, exist_ok=True)
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": PGBOUNCER_PORT,
        "unix_socket_dir": "",
        "auth_type": "trust",
        "auth_file": directory / "users",
        "pool_mode": "transaction",
        "server_round_robin": 1,  # so that consecutive transactions get different server connections
    }
    lines = ["[databases]", f"* = host=127.0.0.1 port={POSTGRES_PORT}", "[pgbouncer]"]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    (directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
    (directory / "users").write_text('"coverage" ""\n')
    with (directory / "log").open("a") as output:
        pooler = subprocess.Popen(
            [program, directory / "pgbouncer.ini"],
            user="nobody" if os.getuid() == 0 else None,  # it refuses to run as root
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    (directory / "pid").write_text(str(pooler.pid))
    _wait_for_port(PGBOUNCER_PORT, True, directory / "log")


def stop_pgbouncer() -> None:
    pid = DATA / "pgbouncer" / "pid"
    if pid.exists() and is_port_open(PGBOUNCER_PORT):
        os.kill(int(pid.read_text()), signal.SIGQUIT)  # from version 1.23, SIGTERM waits for the clients
        _wait_for_port(PGBOUNCER_PORT, False, pid.with_name("log"))


if __name__ == "__main__":
    action, *names = sys.argv[1:]
    for name in names or ("kafka", "postgres", "pgbouncer"):
        globals()[f"{action}_{name}"]()
    if action == "start":
        print(f"Kafka: {BROKERS}\nPostgreSQL: {POSTGRES}/postgres\nPgBouncer: {PGBOUNCER}/postgres")
    elif not names:
        shutil.rmtree(DATA, ignore_errors=True)
