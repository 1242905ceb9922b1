"""Which parts of a text are masked, and which are not. Every token here is made up."""

import shlex
import time

import pytest

from harness.case import UsageError
from harness.masking import masked, unmasked
from harness.scripts.comparison import Comparison, shell_line

SECRET, OTHER = "madeUp1234xyz", "zz99otherValue77"
FORMS = [
    "HF_TOKEN={} torchrun train.py",
    "export WANDB_API_KEY={}; train.py",
    "MY_SERVICE_TOKEN={} train.py",
    "HF_TOKEN_WRITE={} PGPASSWORD={} train.py",
    "AWS_SECRET_ACCESS_KEY='{}' train.py",
    "--hub-token {} train.py",
    "--hub_token={} train.py",
    '--token "{}" train.py',
    "--hub-token \\\n  {} train.py",
    "--use_auth_token {} train.py",
    "+logger.comet.api_key={} train.py",
    "--args token={},script=train.py",
    '{{"apiKey": "{}", "script": "train.py"}}',
    '{{"api_key":"{}","script":"train.py"}}',
    '"{{\\"api_key\\": \\"{}\\"}}" train.py',
    "{{'client_secret': '{}'}} train.py",
    "wandb:\n  api_key: {}\nscript: train.py",
    'password = "{}"\ntrain.py',
    "Namespace(hub_token='{}', script='train.py')",
    "['python', '--hub-token', '{}', 'train.py']",
    "https://me:{}@host.invalid/train.py",
    "git+https://{}@host.invalid/train.py",
    "https://host.invalid/train.py?X-Amz-Date={}&X-Amz-Signature={}",
    "https://host.invalid/a?se={}&sig={}&file=train.py",
    "https://host.invalid/a?access_token={}&file=train.py",
    "https://host.invalid/a?key={}&file=train.py",
    "-H 'Authorization: Bearer {}' train.py",
    "{{'Authorization': 'Basic {}'}} train.py",
    "-H 'X-Api-Key: {}' train.py",
    "curl -s -u me:{} host.invalid/train.py",
    "WANDB_API_KEY=${{WANDB_API_KEY:-{}}} train.py",
    "  wandb_api_key ........ {}\n  script ........ train.py",
    "s3://me:a/b{}@host.invalid/train.py",
    "AZURE_STORAGE_KEY={}{} train.py",
    "WANDB_API_KEY_TEAM={}{} train.py",
    "--wandb_api {}{} train.py",
    'wandb.login(key="{}{}") train.py',
    "https://host.invalid/a?auth={}{}&file=train.py",
]


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_masked_whatever_its_value_and_the_rest_stays(form, depth):
    texts = [form.format(value, value) for value in (SECRET, OTHER)]
    for _ in range(depth):
        texts = [shlex.join(["--baseline", text]) for text in texts]
    one, other = map(masked, texts)
    assert SECRET not in one
    assert one == other == masked(one)
    assert "train.py" in one
    if depth:
        assert len(shlex.split(one)) == 2


@pytest.mark.parametrize(
    "token",
    [
        "hf_" + "aB" * 17,
        "ghp_" + "a1" * 18,
        "AKIA" + "A1" * 8,
        "sk-proj-" + "a1" * 20,
        "xoxb-" + "12-ab" * 4,
        "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + ".c1c1",
        "-----BEGIN PRIVATE KEY-----\nmadeup\n-----END PRIVATE KEY-----",
    ],
)
def test_a_well_known_shape_needs_no_name(token):
    before, mask, after = masked(f"sent {token} today").split()
    assert (before, mask[:8], after) == ("sent", "%masked-", "today")


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer gpt2-large-v2 --max-tokens 512 --tokens_per_batch=4096",
        "--pad_token '<pad>' --eos-token=endoftext2 --mask_token [MASK] --pad_token_id 0",
        "--placeholder_token cat-toy2 --experts_per_token 2 --trigger_token sks",
        "--average_tokens_across_devices true TOKENIZERS_PARALLELISM=false EOS_TOKEN=end",
        "--revision 5be1b4c33342876576f19f2fbb6fc67ad101abcd --cache-key 5be1b4c3334",
        "--cache-key 5be1b4c33342876576f19f2fbb6fc67ad101abcd --api_model org/Llama-3-8B-Instruct",
        "--text_key content --num_key_value_heads 8 --rdzv-id 12345678 --rdzv_endpoint a:1",
        "--use_auth_token train.py --hub-token --lr 3 use_auth_token=True hub_token=None",
        "HF_TOKEN=$HF_TOKEN t.py --hub-token \"$(cat file)\" api_key='${oc.env:KEY}'",
        "HF_TOKEN= t.py --token-file token1234.txt --credentials ./account.json",
        '{"password": "", "lr": 3}',
        "git+ssh://git@host.invalid/a.git@v1 https://host.invalid:8080/a?st=1&page=2",
        "error: argument --hub-token: expected one argument",
        'login(token=args.token, api_key=os.environ["KEY"], password=password)',
        "tests/test_password.py::test_secret[hf_llama] hf_hub_download sk-learn",
        "numerics-ddp-hf:gpt2-pad_token_id:0-fp32-ranks:2 PWD=/home/me1234",
    ],
)
def test_what_is_no_secret_stays(text):
    assert masked(text) == text


@pytest.mark.parametrize("value", ["two words", "a&b;c$d", "it's", 'a"b', "x"])
@pytest.mark.parametrize("form", [["--password", "{}"], ["--password={}"], ["db.password={}"]])
def test_an_id_does_not_depend_on_how_a_secret_must_be_quoted(form, value):
    def comparison(secret, rate="3"):
        line = shell_line(["python", "t.py", *(word.format(secret) for word in form), "--lr", rate])
        return Comparison(command=line, baseline=line)

    assert comparison(value).id == comparison(SECRET).id != comparison(SECRET, rate="4").id
    assert comparison(value).repeat == comparison(SECRET).repeat


@pytest.mark.parametrize("source", ["variable", "url in a variable", "command", "arguments"])
@pytest.mark.parametrize(
    "line",
    [f"bad {OTHER}!", f"cut {OTHER[:9]}\nnext", f"{OTHER[5:]} cut", f"'{OTHER[:7]}...{OTHER[9:]}'"],
)
def test_a_known_secret_is_masked_where_it_stands_bare_or_cut(monkeypatch, source, line):
    assert masked(line) == line
    if source == "variable":
        monkeypatch.setenv("SOME_API_KEY", OTHER)
    elif source == "url in a variable":
        monkeypatch.setenv("INDEX_URL", f"https://me:{OTHER}@host.invalid")
    elif source == "arguments":
        monkeypatch.setattr("sys.argv", ["pytest", "--hub-token", OTHER])
    shown = masked(line, f"t.py --hub-token {OTHER}" if source == "command" else "")
    assert OTHER[:4] not in shown
    assert OTHER[-4:] not in shown


@pytest.mark.parametrize("key", ["a1" * 20, f"'{'a1' * 20}'", f"local-{'a1' * 20}"])
def test_the_key_of_a_wandb_login(key):
    assert "a1" not in masked(f"wandb login --host https://host.invalid {key} && train.py")


def test_a_password_that_is_a_plain_word_does_not_garble_the_rest(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "deepspeed")
    assert masked("deepspeed t.py") == "deepspeed t.py"


def test_a_masked_command_is_filled_in_from_the_environment(monkeypatch):
    line = f"t.py --hub-token {SECRET}"
    monkeypatch.delenv("HUB_TOKEN", raising=False)
    with pytest.raises(UsageError, match="export HUB_TOKEN"):
        unmasked(masked(line))
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    assert unmasked(masked(line)) == line
    monkeypatch.setenv("HUB_TOKEN", "a;b")
    assert unmasked("%masked-HUB_TOKEN%") == "a;b"
    with pytest.raises(UsageError, match="needs quoting"):
        unmasked(masked(line))


@pytest.mark.parametrize("piece", ["a", "token", "key=", "a.", "\\", "://", "'", "--token ", " "])
def test_a_long_line_does_not_stall_it(piece):
    started = time.process_time()
    masked("--password " + piece * (200_000 // len(piece)))
    assert time.process_time() - started < 5
