"""`configs/chat.yaml`, through the `openai` client."""

import contextlib
import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.chat.models import CHAT, Reference, user
from tests.cli.conftest import CommandLine, cli  # noqa: F401
from tests.monitor.jobs import eventually
from tests.support import LIMIT

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 100_000
SLOTS = 3


class Server:
    def __init__(self, cli, **args):  # noqa: F811
        settings = [f"--set=args.{name}={value}" for name, value in {"port": 0, **args}.items()]
        self.job = cli.start("run", CHAT, "--json", *settings)
        line = self.job.process.stdout.readline().decode()
        assert line.startswith("listening on http://127.0.0.1:"), (line, self.job.finish())
        self.port = int(line.rpartition(":")[2])
        address = f"{line.split()[-1]}/v1"
        self.client = openai.OpenAI(base_url=address, api_key="-", max_retries=0, timeout=2 * LIMIT)

    def create(self, text="Hi", **options):
        defaults = {"model": "any", "messages": user(text), "temperature": 0}
        return self.client.chat.completions.create(**defaults | options)

    def ask(self, text="Hi", **options):
        reply = self.create(text, **options)
        return reply.choices[0].message.content, *counts(reply.usage)

    def stream(self, text="Hi", **options):
        usage = {"include_usage": True}
        *chunks, last = self.create(text, stream=True, stream_options=usage, **options)
        return "".join(contents(chunks)), *counts(last.usage)

    def send(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=LIMIT)
        connection.request("GET" if body is None else "POST", path, body)
        return contextlib.closing(connection)

    def fetch(self, path, body=None):
        with self.send(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [each for family in families for each in family.samples]
        ours = {each.name: each.value for each in samples if each.labels.get("function") == "chat"}
        return ours[f"aioflow_serving_requests_{name}"]

    def wait_for(self, running, queued=0):
        eventually(lambda: (self.metric("running"), self.metric("queued")) == (running, queued))

    def stop(self):
        self.client.close()
        self.job.signal(signal.SIGTERM)
        done = self.job.finish()
        assert (done.code, done.json["status"]) == (128 + signal.SIGTERM, "interrupted")
        return done.err


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def contents(chunks):
    return [chunk.choices[0].delta.content or "" for chunk in chunks]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with contextlib.ExitStack() as clean_up:
        command_line = CommandLine(tmp_path_factory.mktemp("server"), clean_up)
        settings = {"context": CONTEXT, "max_size": SLOTS, "max_queue": 2, "prefill": 16}
        server = Server(command_line, model=tiny, **settings)
        yield server
        assert server.stop() == "error: the job was interrupted by SIGTERM\n"


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


def test_it_lists_its_model_and_listens_on_localhost_only(server, tiny):
    assert [model.id for model in server.client.models.list()] == [str(tiny)]
    assert server.client.models.retrieve(str(tiny)).object == "model"
    with pytest.raises(openai.NotFoundError, match="the only model here"):
        server.client.models.retrieve("other")
    connections = psutil.Process(server.job.process.pid).net_connections("inet")
    assert {each.laddr.ip for each in connections} == {"127.0.0.1"}


def test_greedy_text_equals_transformers_alone_and_while_others_join_and_leave(server, reference):
    asked = {"Hi": 40, "Crêpes, 寿司 and 🥐": 7, "A long story. " * 25: 20, "": 1, "Why?": 70}
    expected = [reference.greedy(user(text), limit) for text, limit in asked.items()]
    assert [server.ask(text, max_tokens=limit) for text, limit in asked.items()] == expected
    server.wait_for(running=0)
    with server.create("Go on for ever.", stream=True), ThreadPoolExecutor(SLOTS) as clients:
        for ask in (server.ask, server.stream):
            replies = [clients.submit(ask, text, max_tokens=limit) for text, limit in asked.items()]
            assert [each.result() for each in replies] == expected


def test_a_stream_has_the_protocols_shape(server):
    chunks = list(server.create(stream=True, max_tokens=99, max_completion_tokens=5))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, "length"]
    assert {(each.id, each.object, each.usage) for each in chunks} == {
        (chunks[0].id, "chat.completion.chunk", None)
    }
    whole = server.create(max_tokens=5, stop=None, seed=None)
    assert (whole.object, whole.choices[0].finish_reason) == ("chat.completion", "length")
    assert whole.choices[0].message.content == "".join(contents(chunks))
    body = json.dumps({"messages": user("Hi"), "stream": True, "max_tokens": 1})
    assert server.fetch("/v1/chat/completions", body)[1].endswith("}\n\ndata: [DONE]\n\n")


def test_content_may_come_in_parts(server, reference):
    parts = [{"type": "text", "text": text} for text in ("Hi", "there")]
    given = [{"role": "developer", "content": "Be brief."}, *user(parts)]
    meant = [{"role": "system", "content": "Be brief."}, *user("Hi\nthere")]
    assert server.ask(messages=given, max_tokens=9) == reference.greedy(meant, 9)


def test_a_stop_string_of_several_tokens_is_never_sent(server):
    text = server.ask(max_tokens=40)[0]
    stop = text[10:14]
    before = text[: text.index(stop)]
    for stops in (stop, [text[:3] + "never", stop]):
        whole = server.create(stop=stops)
        (choice,) = whole.choices
        assert (choice.message.content, choice.finish_reason) == (before, "stop")
        assert server.stream(stop=stops) == (before, *counts(whole.usage))
    assert server.stream(stop=text[-2:] + "never", max_tokens=40)[0] == text


def test_a_seed_decides_what_is_sampled(server):
    def sample(seed):
        return server.ask(temperature=1.5, top_p=0.9, seed=seed, max_tokens=30)[0]

    alone = [sample(seed) for seed in (1, 2, None, None)]
    with ThreadPoolExecutor(2) as clients:
        assert list(clients.map(sample, (1, 2))) == alone[:2]
    assert len(set(alone)) == 4


BAD_OPTIONS = [
    ({"messages": []}, "messages"),
    ({"messages": user(None)}, "messages.0.content"),
    ({"messages": user([{"type": "image_url", "image_url": {}}])}, "not 'image_url'"),
    ({"messages": [{"role": "judge", "content": "x"}]}, "not 'judge'"),
    ({"messages": [*user("x"), {"role": "system", "content": "x"}]}, "the system speaks first"),
    ({"messages": user("x" * CONTEXT)}, f"maximum context length is {CONTEXT} tokens"),
    ({"messages": user("x" * 66 * CONTEXT)}, "the body is longer than"),
    ({"max_tokens": CONTEXT}, f"and the reply {CONTEXT}"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"seed": "one"}, "seed"),
    ({"stop": ""}, "stop"),
    ({"n": 2}, "not 2"),
    ({"tools": [{"type": "function"}]}, "tools: not supported"),
    ({"functions": [{"name": "f"}]}, "functions: not supported"),
    ({"tool_choice": "required"}, "not 'required'"),
    ({"response_format": {"type": "json_object"}}, "not 'json_object'"),
]
HI = json.dumps({"messages": user("Hi")})
BAD_BODIES = ["", b"\xff", "[]", "[" * 60_000, HI.replace("Hi", r"\ud800")]
BAD_BODIES += [HI[:-1] + ', "top_p": NaN}']


def test_a_bad_request_gets_400_and_harms_no_other(server, reference):
    with server.create("Why?", stream=True) as other:
        for stream, (options, complaint) in enumerate(BAD_OPTIONS):
            with pytest.raises(openai.BadRequestError, match=complaint) as caught:
                server.create(stream=bool(stream % 2), **options)
            assert caught.value.type == "invalid_request_error"
        for body in BAD_BODIES:
            status, answer = server.fetch("/v1/chat/completions", body)
            assert status == 400 and json.loads(answer)["error"]["message"]
        text = "".join(contents(next(other) for _ in range(30)))
    assert reference.greedy(user("Why?"), 70)[0].startswith(text)
    status, answer = server.fetch("/v1/chat/completions")
    assert status == 405 and json.loads(answer)["error"]["type"] == "invalid_request_error"


def test_overload_gets_503_and_a_client_that_leaves_frees_its_place(server, reference):
    server.wait_for(running=0)
    refused = server.metric("refused_total")
    with ThreadPoolExecutor(1) as client, contextlib.ExitStack() as holders:
        streams = [holders.enter_context(server.create(stream=True)) for _ in range(SLOTS - 1)]
        unstreamed = holders.enter_context(server.send("/v1/chat/completions", HI))
        server.wait_for(running=SLOTS)
        with server.send("/v1/chat/completions", HI):
            waiting = client.submit(server.stream, max_tokens=40)
            server.wait_for(running=SLOTS, queued=2)
            for stream in (False, True):
                with pytest.raises(openai.InternalServerError) as caught:
                    server.create(stream=stream)
                assert caught.value.status_code == 503
                assert caught.value.response.headers["Retry-After"] == "1"
        server.wait_for(running=SLOTS, queued=1)
        streams[0].close()
        assert waiting.result() == reference.greedy(user("Hi"), 40)
        unstreamed.close()
        server.wait_for(running=SLOTS - 2)
    server.wait_for(running=0)
    assert server.metric("refused_total") == refused + 2


def test_a_reset_that_cancels_ends_a_stream_with_an_error(server, reference, cli):  # noqa: F811
    with server.create(stream=True) as stream:
        assert cli("session", "reset", "--cancel", "--pid", server.job.process.pid).code == 0
        with pytest.raises(openai.APIError, match="cancelled"):
            list(stream)
    assert server.ask(max_tokens=40) == reference.greedy(user("Hi"), 40)


def test_the_default_model_answers_as_in_transformers(cli, llm):  # noqa: F811
    try:
        folder = llm.loading.find_model(DEFAULT_MODEL)
    except llm.loading.BadModel as error:
        pytest.skip(f"needs a download: {error}")
    server, reference = Server(cli), Reference(folder)
    asked = {"What is the capital of France?": 20, "Translate to English: 寿司 🥐 2048": 12}
    with ThreadPoolExecutor(2) as clients:
        replies = [clients.submit(server.stream, text, max_tokens=n) for text, n in asked.items()]
        expected = [reference.greedy(user(text), limit) for text, limit in asked.items()]
        assert [each.result() for each in replies] == expected
    capital, _, tokens = expected[0]
    assert "Paris" in capital and tokens < 20  # it ended of its own accord
    assert "Traceback" not in server.stop()


def test_a_folder_that_is_no_model_is_one_line(cli):  # noqa: F811
    done = cli("run", CHAT, "--set=args.port=0", "--set=args.model=.")
    assert done.code == 1 and "has no config.json" in done.err and done.err.count("\n") == 1
