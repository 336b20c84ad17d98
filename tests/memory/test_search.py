import random

import pytest

from gateway.memory import index
from gateway.settings.document import ConfigError
from tests.support.harness import ALICE

FOUND_BY = {
    "tell me about Will": "Will is allergic to nuts",
    "acme": "We license Acme™",
    "میخواهم": "می\u200cخواهم",
    "what database does billing use?": "The billing service stores invoices in the Postgres database.",
    "who deployed?": "Deployments are done by the platform team, and it is what they do.",
    "cafe zurich lodz": "Café in Zürich, near Łódź",
    "STRASSE": "Hauptstraße oder Straße 5",
    "ПОЕЗД": "Поезд отходит в полдень",
    "数据库": "计费系统的数据库是开源的",
    "東京": "来週は東京へ出張します",
    "서울": "회의는 서울에서 열립니다",
    "กาแฟ": "ฉันชอบดื่มกาแฟตอนเช้า",
    "किताब": "यह किताब अच्छी है",
    "كتاب": "هذا كِتَاب جديد",
    "order id": "The key is customer_order_id.",
    "🚀": "Launch🚀day",
    "to be": "To be, or not to be",
}


async def test_questions_find_their_answers_in_any_script(serve_with_memory):
    mind = (await serve_with_memory()).memory_client(ALICE)
    for text in (*FOUND_BY.values(), "Billing is what finance does on Fridays."):
        await mind.remember(memory=text)
    assert {query: (await mind.recall(query))[0] for query in FOUND_BY} == FOUND_BY
    for odd in ("", '"', "x NOR (y)", "x* OR ^y", "'); DROP TABLE docs; --", "\0", "x " * 16_000):
        assert await mind.recall(odd) == []


async def test_an_index_that_followed_changes_ranks_like_one_built_afresh(serve_with_memory, monkeypatch):
    monkeypatch.setattr(index, "MAX_CHANGES", 8)
    chance, names = random.Random(8), []
    writer, follower = [(await serve_with_memory()).memory_client(ALICE) for _ in range(2)]
    for step in range(60):
        text = " ".join(chance.choices(["red", "green", "blue", "cyan", "plum"], k=chance.randint(1, 6)))
        if step % 4 == 2:
            await writer.update(id=chance.choice(names), memory=text)
        elif step % 8 == 7:
            await writer.delete(id=names.pop(chance.randrange(len(names))))
        else:
            names.append(
                (await writer.remember(memory=text, scope=chance.choice(["private", "shared"])))["id"]
            )
        if step % 3 == 0 and not 20 < step < 45:
            await follower.recall("red")
    monkeypatch.setattr(index, "MAX_SPACES", 2)
    fresh = (await serve_with_memory()).memory_client(ALICE)
    for query in ("red", "green plum", "blue cyan red"):
        results = [await mind.search(query=query, limit=12) for mind in (writer, follower, fresh)]
        assert results[0] == results[1] == results[2] and len(results[0]["items"]) > 5


async def test_embeddings_find_by_meaning_even_what_was_written_without_them(serve_with_memory, model):
    plain = (await serve_with_memory()).memory_client(ALICE)
    allergy, car, query = (
        "Ada is allergic to peanuts.",
        "The car is parked on level 3.",
        "which foods are unsafe?",
    )
    entry = await plain.remember(memory=allergy)
    semantic = (await serve_with_memory({"embeddings": {"model": model}})).memory_client(ALICE)
    await semantic.remember(memory=car)
    assert (await plain.recall(query), await semantic.recall(query)) == ([], [allergy])
    await plain.delete(id=entry["id"])
    assert (await semantic.recall(query), await semantic.recall("where is my vehicle?")) == ([], [car])


async def test_a_model_that_cannot_be_loaded_stops_the_start(serve_with_memory):
    with pytest.raises(ConfigError, match=r"memory.embeddings.model: cannot load .*nowhere"):
        await serve_with_memory({"embeddings": {"model": "./nowhere"}})
