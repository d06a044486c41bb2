import pytest

from s3msd.config.runs import HostedModelConfig
from s3msd.data.preparation import sample_per_class
from s3msd.utils.errors import InputError
from support.factories import build_config, import_notebook_definitions


def fetch_completions(server, posts, **overrides):
    hosted = import_notebook_definitions("experiments/hosted")
    host = HostedModelConfig(**server.row | overrides)
    return hosted.fetch_completions(host, build_config().prompt, posts)


def test_fetch_completions_retries_errors_and_caches_results(chat_server, posts):
    chat_server.script = [429, 503, {"content": "Answer: no"}, 400, {"content": None}, 401]
    with pytest.raises(InputError, match=r"far failed on post p3: .*401"):
        fetch_completions(chat_server, posts)
    assert fetch_completions(chat_server, posts) == ["Answer: no", "", "", *["Answer: yes"] * 3]
    assert len(chat_server.request_log) == 5
    model, question, authorization = chat_server.request_log[0]
    assert (model, authorization) == ("big", "Bearer not-a-real-key")
    assert question.startswith('Caption: "lovely pet" Is the caption sarcastic?')
    fetch_completions(chat_server, posts[:1], model="bigger")
    assert len(chat_server.request_log) == 6


def test_fetch_completions_treats_invalid_prompt_as_refusal(chat_server, posts):
    chat_server.script = [(status, {"error": {"code": "invalid_prompt"}}) for status in (400, 200)]
    assert fetch_completions(chat_server, posts[:3]) == ["", "", "Answer: yes"]


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "overloaded"}},
        {"choices": []},
        {"choices": [{"finish_reason": "error", "message": {"content": ""}}]},
        "a web page",
    ],
)
def test_fetch_completions_does_not_cache_error_with_status_200(chat_server, posts, body):
    chat_server.script = [(200, body)]
    with pytest.raises(InputError, match="far failed on post p0"):
        fetch_completions(chat_server, posts[:1])
    assert fetch_completions(chat_server, posts[:1]) == ["Answer: yes"]


def test_fetch_completions_raises_on_retry_limit_or_missing_key(chat_server, posts, monkeypatch):
    chat_server.script = [500] * 20
    with pytest.raises(InputError, match="500"):
        fetch_completions(chat_server, posts)
    monkeypatch.delenv("TEST_KEY")
    with pytest.raises(InputError, match="set TEST_KEY"):
        fetch_completions(chat_server, posts)


@pytest.mark.parametrize(
    ("key_variable", "expected_authorization"),
    [(None, None), ("TEST_KEY", "Bearer not-a-real-key")],
)
def test_create_client_strips_openai_credentials(
    chat_server, posts, monkeypatch, key_variable, expected_authorization
):
    for suffix in ("API_KEY", "ORG_ID", "PROJECT_ID", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{suffix}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private")
    fetch_completions(chat_server, posts[:1], key_variable=key_variable)
    assert chat_server.headers["Authorization"] == expected_authorization
    assert "private" not in str(chat_server.headers)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("No sun here, so the praise is false.\n**Answer:** Yes", 1),
        ('I might say "Answer: yes", but the answer is no.', 0),
        ("Yes.", 1),
        ("No, I cannot help with that.", None),
        ("Answer: not sure", None),
        ("", None),
        ("I cannot answer. No picture was given.", None),
        ("Answer: no picture was given", None),
        ("I cannot answer yes or no.", None),
        ("Answer: No, it is sincere.", 0),
        ("The answer is no because it rains.", 0),
        ("Answer: no sarcasm", 0),
        ("Answer: No - there is no irony.", 0),
        ("Final answer - yes it is", 1),
    ],
)
def test_parse_answer_accepts_only_explicit_answers(completion, expected):
    assert import_notebook_definitions("experiments/hosted").parse_answer(completion) == expected


def test_sample_per_class_is_balanced_and_order_independent(posts):
    assert sorted(post.label for post in sample_per_class(posts, 2, 0)) == [0, 0, 1, 1]
    assert sample_per_class(posts, 2, 0) == sample_per_class(posts[::-1], 2, 0)
    assert len(sample_per_class(posts[:5], 250, 0)) == 4


def test_fetch_completions_treats_null_message_as_refusal(chat_server, posts):
    chat_server.script = [
        (200, {"choices": [{"finish_reason": "content_filter", "message": None}]})
    ]
    assert fetch_completions(chat_server, posts[:2]) == ["", "Answer: yes"]


def test_fetch_completions_does_not_cache_empty_truncated_text(chat_server, posts, capsys):
    chat_server.script = [
        (200, {"choices": [{"finish_reason": "length", "message": {"content": ""}}]})
    ]
    assert fetch_completions(chat_server, posts[:2]) == ["", "Answer: yes"]
    assert "1 completions were empty at the token limit" in capsys.readouterr().out
    assert fetch_completions(chat_server, posts[:1]) == ["Answer: yes"]
