import ssl

import pytest

from toolfleet_contracts import ConfigurationError
from toolfleet_producers.broker.redis_urls import RedisUrl
from toolfleet_workers.settings import Settings


def parse(url):
    return RedisUrl.parse(url, "SETTING")


@pytest.mark.parametrize(
    "url",
    [
        "sentinel://u:p%40+@a/2;sentinel://u:p%40+@[::1]:5/2?master_name=m&sentinel_password=s+%26",
        "sentinel://u:p%40+@a/2?master_name=m&sentinel_password=s+%26;sentinel://[::1]:5;",
        "sentinel://a:26379;sentinel://[::1]:5?master_name=m&sentinel_password=s+%26&db=2&username=u&password=p%40+",
    ],
)
def test_any_part_of_a_sentinel_url_may_give_the_login_and_the_options(url):
    parsed = parse(url)
    assert (parsed.addresses, parsed.master_name, parsed.tls) == ((("a", 26379), ("::1", 5)), "m", False)
    assert parsed.options == {"username": "u", "password": "p@+", "db": 2}
    assert parsed.sentinel_login == {"password": "s+&"}
    assert "+" not in repr(parsed)
    assert Settings(broker_url=url).rate_store_url == url


@pytest.mark.parametrize("spelling", ["CERT_REQUIRED", "required"])
@pytest.mark.parametrize("scheme", ["redis", "rediss", "sentinel", "sentinels"])
def test_an_option_about_tls_turns_it_on_in_either_spelling(scheme, spelling):
    parsed = parse(f"{scheme}://host?ssl_cert_reqs={spelling}")
    assert (parsed.tls, parsed.options) == (True, {"ssl_cert_reqs": ssl.CERT_REQUIRED})


def test_a_semicolon_in_a_password_does_not_split_the_url():
    assert parse("redis://:a;b@host").options == {"password": "a;b"}


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("redis://:planted/x@host", "Percent-encode"),
        ("redis://:1?planted@host", "Percent-encode"),
        ("redis://:1#planted@host", "Percent-encode"),
        ("redis://host:planted", "check its port"),
        ("redis://host/planted", "Its db has"),
        ("redis://host?protocol=planted", "Its protocol has"),
        ("redis://host?socket_timeout=nan", "Its socket_timeout has"),
        ("redis://host?credential_provider=planted:Nothing", "Its credential_provider has"),
        ("rediss://host?ssl_cert_reqs=planted", "Its ssl_cert_reqs has"),
        ("sentinel://host?sentinel_password=a&planted=b", "not one of: client_name"),
        ("sentinel://:planted@a;sentinel://:other@b", "disagree about password"),
        ("sentinels://a;sentinel://b", "each of its parts alike"),
        ("redis://a;redis://b", "several hosts"),
        ("redis://a?master_name=planted", "Only sentinel://"),
        ("planted", "Start it"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, told):
    with pytest.raises(ConfigurationError, match=f"SETTING is not a valid URL.*{told}") as caught:
        parse(url)
    assert "planted" not in str(caught.value)
    assert caught.value.__context__ is None
