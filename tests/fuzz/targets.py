from tests.fuzz import responses, texts

TARGETS = responses.TARGETS | texts.TARGETS
