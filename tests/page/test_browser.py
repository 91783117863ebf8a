"""The page in a real browser, used as a person uses it."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT
from support.seeing import encoded, needs_the_extra
from support.tiny import seeing, talker

expect = pytest.importorskip("playwright.sync_api").expect

HELLO = "Hello there."


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def last_reply(page, count):
    """Waits until the conversation has this many replies, and the last has ended."""
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)
    return page.locator(".reply").last


def ask(page, text):
    count = page.locator(".reply").count()
    send(page, text)
    return last_reply(page, count + 1)


def sent_body(page, action):
    with page.expect_request("**/page/chat") as sent:
        action()
    return sent.value.post_data_json


def click(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def give_file(page, field, name, data, kind="text/plain"):
    page.locator(field).set_input_files({"name": name, "mimeType": kind, "buffer": data})


def exported(page):
    with page.expect_download() as download:
        click(page, "Export all conversations")
    return json.loads(download.value.path().read_bytes())


def lit_text(page):
    """What is lit up, and the class of the message that it is in."""
    return page.evaluate(
        """() => [...CSS.highlights.get("passage") ?? []].map(
            (range) => [range.toString(), range.startContainer.parentElement.closest("article").className])"""
    )


def test_markdown_that_comes_in_parts_is_rendered_as_it_is_after_a_reload(page, server):
    server.stepper.steps_left = 0
    send(page, "markdown")
    reply = page.locator(".reply")
    for steps, shown in ((2, "Some **bo"), (2, "def add(a"), (3, "12"), (1, "First")):
        server.stepper.steps_left = steps
        expect(reply).to_contain_text(shown)
    expect(reply.locator("strong")).to_have_text("bold")  # The reply has yet to end.
    server.stepper.steps_left = math.inf
    expect(last_reply(page, 1).locator("ol > li msup")).to_have_count(1)
    streamed = reply.locator(".markdown").last.inner_html()

    page.reload()
    expect(reply.locator("ol > li")).to_have_count(2)
    assert reply.locator(".markdown").last.inner_html() == streamed
    expect(reply.locator("h1")).to_have_text("Title")
    expect(reply.locator("td")).to_have_text(["1", "2"])
    expect(reply.locator("pre .keyword")).to_have_text(["def", "return"])
    click(reply, "Copy the code")
    assert page.evaluate("navigator.clipboard.readText()") == talker.CODE
    reply.locator(".gain").click()
    expect(reply.locator(".drafting")).to_contain_text(re.compile(r"No draft in \d rounds. Lookup found nothing"))


def test_text_of_the_model_of_files_and_of_imports_stays_text(page, elsewhere):
    hostile = talker.hostile_text(elsewhere.url)
    give_file(page, "#attach-file", hostile, hostile.encode())
    reply = ask(page, f"{hostile} hostile")
    expect(reply.get_by_role("link")).to_have_text(["Image: cat"])
    expect(reply).to_contain_text("<script>window.ran=1</script>")
    expect(page.locator(".file .name")).to_have_text(hostile)

    data = exported(page)
    [conversation] = data["conversations"]
    conversation |= {"id": "other", "title": hostile}
    conversation["messages"][1]["reply"] |= {"model": hostile, "reasoning": hostile, "reasons": {"loss": hostile}}
    give_file(page, "#import-file", "chats.json", json.dumps(data).encode())
    page.locator("a[href='#/chat/other']").click()
    page.locator(".reasoning summary").click()
    expect(page.locator(".reasoning a")).to_have_count(1)
    page.locator(".gain").click()
    expect(page.locator(".drafting")).to_contain_text(hostile)

    conversation["messages"][0]["attachments"] = [{"kind": "picture", "name": "a", "data": f"{elsewhere.url}/d"}]
    give_file(page, "#import-file", "chats.json", json.dumps(data).encode())
    expect(page.locator("#toast")).to_contain_text("damaged at conversations[0].messages[0].attachments[0]")
    assert page.evaluate("[window.ran, document.querySelectorAll('main img, main script, math [href]').length]") == [
        None,
        0,
    ]
    assert elsewhere.asked == []


def test_the_policy_would_stop_a_remote_image_and_html_from_a_string(browser, server, elsewhere):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        load = "(src) => new Promise((done) => Object.assign(new Image(), { onerror: () => done(true), src }))"
        assert page.evaluate(load, f"{elsewhere.url}/e") and elsewhere.asked == []
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("() => { document.body.innerHTML = '<b>' }")


def test_the_drafting_shows_origins_rejected_guesses_and_the_copied_passage(page):
    page.get_by_label("Model", exact=True).select_option("fixed")
    reply = ask(page, f"List the ships:{talker.SHIPS.replace(' Mike', ' Xray')}")
    expect(reply.locator(".tokens")).to_have_count(0)
    reply.locator(".gain").click()
    assert reply.locator(".tokens").inner_text() == talker.SHIPS
    expect(reply.locator(".legend li")).to_have_text([re.compile(r"Copied\d+%"), re.compile(r"Model\d+%")])
    expect(reply.locator(".tokens .target", has_text="Mike")).to_have_count(1)
    expect(reply.get_by_role("img", name="Tokens in each round")).to_be_visible()
    expect(reply.get_by_role("img", name="Guess 1 of a round")).to_be_visible()
    expect(reply.locator(".drafting")).to_contain_text("The size of drafts is fixed")

    wrong = reply.locator(".tokens del", has_text="Xr").first
    expect(wrong).to_be_hidden()
    reply.get_by_label("Show rejected guesses").check()
    expect(wrong).to_have_css("text-decoration-line", "line-through")
    expect(wrong).to_be_visible()

    reply.locator(".tokens .prompt", has_text="Hotel").hover()
    expect(page.locator("#tip")).to_contain_text("Copied from your message")
    run = "".join(reply.locator(".pointed").all_text_contents()).strip()
    assert " " in run and lit_text(page) == [[run, "message question"]]
    page.mouse.move(0, 0)
    assert lit_text(page) == []

    # The next reply follows the last in showing its drafting. This conversation lacks the words, so they are recalled.
    page.get_by_role("link", name="New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    ask(page, "ships").locator(".tokens .earlier_reply").last.hover()
    expect(page.locator("#tip")).to_contain_text("Copied from a reply in “List the ships")


def test_the_gain_is_withheld_at_first_and_then_shown_while_the_reply_is_written(page, server):
    server.stepper.steps_left = 3
    send(page, "forever")
    gain = page.get_by_role("button", name=re.compile("^Drafting|times plain"))
    expect(gain).to_have_accessible_name("Drafting")
    server.stepper.steps_left = 30
    expect(gain).to_have_accessible_name(re.compile(r"^[2-9]\.\d times plain decoding, .+ saved estimate$"))
    click(page, "Stop")
    last_reply(page, 1)


def test_a_passage_is_the_one_that_follows_the_longest_match(page):
    search = """async ([run, before, ...texts]) => {
        const { findPassage } = await import("./static/passages.js");
        const found = findPassage(run, before, texts.map((text, label) => ({ text, label })));
        return found && [found.source.label, found.start];
    }"""
    assert page.evaluate(search, [" fox", "a red", "a red fox, a grey fox", "the red fox"]) == [0, 5]
    assert page.evaluate(search, [" fox", "red", "a red fox", "the red fox"]) == [1, 7]  # The latest wins a tie.
    assert page.evaluate(search, [" fox", "red", "grey fox"]) is None  # Lookup needs a match to follow.


def test_a_reply_can_be_stopped_and_retried_and_a_message_edited_without_loss(page, server):
    server.stepper.steps_left = 2
    send(page, "forever" + "." * 300)
    expect(page.locator(".progress")).to_contain_text(re.compile(r"Reading the prompt: \d\d+ of 3\d\d tokens"))
    server.stepper.steps_left = 8
    expect(page.locator(".reply")).to_contain_text("tick tock")
    page.keyboard.press("Escape")
    expect(last_reply(page, 1)).to_contain_text("Stopped.")
    expect(page.locator("#context")).to_have_text(re.compile(r"Context: 3\d\d of 4,096"))
    server.stepper.steps_left = math.inf
    ask(page, "Go on")

    click(page.locator(".question").first, "Edit")
    page.get_by_label("Edit the message").fill("Hi")
    assert sent_body(page, lambda: page.keyboard.press("Enter"))["messages"] == [{"role": "user", "content": "Hi"}]
    click(last_reply(page, 1), "Try again")
    expect(page.locator(".reply[aria-busy=false] .branches")).to_have_text("2/2")

    page.reload()
    click(page.locator(".question"), "Previous version")
    expect(page.locator(".message")).to_contain_text(["forever", "tick tock", "Go on", HELLO])
    assert server.http.get("/page/state").json()["requests"] == []


def test_settings_start_from_the_servers_and_a_call_can_be_answered(page):
    click(page, "Settings")
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", "40")
    page.get_by_label("Top-p").fill("0.5")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_text("Tools and other request fields").click()
    page.locator("#extra").fill("{oops")
    click(page, "Save")
    click(page, "Fill in an example tool")  # The dialog has stayed open.
    click(page, "Save")

    body = sent_body(page, lambda: send(page, "Weather?"))
    assert (body["top_p"], "top_k" in body, body["messages"][0]["content"]) == (0.5, False, "Be brief.")
    reply = last_reply(page, 1)
    expect(reply.locator(".call")).to_contain_text('Calls weather{"city": "Oslo"}')
    expect(reply.get_by_text("I should look.")).to_have_count(0)
    reply.get_by_text("Reasoning", exact=True).click()
    expect(reply.get_by_text("I should look.")).to_be_visible()
    reply.get_by_label("The result of weather").fill("22 degrees")
    *_, call, result = sent_body(page, lambda: click(reply, "Send the result"))["messages"]
    assert result == {"role": "tool", "content": "22 degrees", "tool_call_id": call["tool_calls"][0]["id"]}
    expect(last_reply(page, 2)).to_contain_text("It is sunny.")


def test_an_error_is_said_in_words_and_what_was_typed_is_kept(page):
    box = page.get_by_label("Message", exact=True)
    give_file(page, "#attach-file", "long.txt", b"x" * 5000)
    send(page, "Read this")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 4096 tokens")
    expect(box).to_have_value("Read this")
    expect(page.locator("#conversations a")).to_have_count(0)
    click(page, "Remove long.txt")
    ask(page, "Hi")

    page.route("**/page/*", lambda route: route.abort())
    send(page, "Read this")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.locator("#connection")).to_have_text("Offline")
    page.unroute("**/page/*")
    expect(page.locator("#connection")).to_have_text("Online")
    page.reload()
    expect(box).to_have_value("Read this")
    expect(page.locator(".message")).to_contain_text(["Hi", HELLO])
    assert len(exported(page)["conversations"][0]["messages"]) == 2


def deliver(page, kind, name, data, media_type):
    """Pastes or drops a file."""
    page.evaluate(
        """([kind, name, data, type]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(data)], name, { type }));
            const details = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
            const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
            document.getElementById("input").dispatchEvent(new Kind(kind, details));
        }""",
        [kind, name, list(data), media_type],
    )


def test_a_text_file_is_read_however_it_was_saved_and_others_are_refused(page):
    text = "Caf\u00e9 \u2013 5 \u20ac\nNext"
    saved = [
        text.encode(),
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode("cp1252"),
    ]
    for data in saved:
        deliver(page, "drop", "menu.txt", data, "text/plain")
    for name, data, reason in (
        ("a.zip", b"PK\0\0", "Only pictures and text"),
        ("a.png", b"", "talker reads only text"),
    ):
        deliver(page, "paste", name, data, "image/png" if name == "a.png" else "")
        expect(page.get_by_role("alert")).to_contain_text(f"{name} was not attached. {reason}")
    [message] = sent_body(page, lambda: send(page, "Hi"))["messages"]
    assert [part["text"] for part in message["content"]] == [f"menu.txt:\n```\n{text}\n```\n"] * 4 + ["Hi"]


@needs_the_extra
def test_a_pasted_picture_goes_to_the_model_that_was_picked(page):
    page.get_by_label("Model", exact=True).select_option("seer")
    deliver(page, "paste", "cat.png", encoded(seeing.picture(0)), "image/png")
    body = sent_body(page, lambda: send(page, "Look"))
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    expect(last_reply(page, 1).locator(".facts")).to_contain_text("3 tokens · seer")
    assert page.get_by_alt_text("cat.png").evaluate("(image) => image.naturalWidth") == 56


def test_conversations_can_be_found_renamed_deleted_exported_and_imported(page, server):
    ask(page, "First")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator(".reply")).to_have_count(0)
    ask(page, "ships")
    titles = page.locator("#conversations a")
    page.get_by_label("Search conversations").fill("FOXTROT")
    expect(titles).to_have_text(["ships"])
    titles.hover()
    click(page, "Rename")
    page.keyboard.type("Fleet\n")
    page.get_by_label("Search conversations").fill("")
    data = exported(page)

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    last_reply(other_tab, 1)
    titles.last.hover()
    click(page.locator("#conversations li").last, "Delete")
    expect(other_tab.locator("#conversations a")).to_have_text(["Fleet"])
    click(page, "Undo")
    expect(titles).to_have_text(["Fleet", "First"])
    ask(other_tab, "More")
    expect(page.locator(".reply")).to_contain_text(["Zulu", HELLO])
    other_tab.close()

    # Fleet has grown since the export, so the old one comes in beside it.
    for source, said in (
        (json.dumps(data).encode("utf-16"), "Imported 1 conversation. 1 was here already."),
        (json.dumps(data | {"version": 2}).encode(), "from a newer mlxspec"),
        (json.dumps(data).encode()[:-9], "cut short"),
    ):
        give_file(page, "#import-file", "chats.json", source)
        expect(page.locator("#toast")).to_contain_text(said)
    page.reload()
    expect(titles).to_have_text(["Fleet", "Fleet", "First"])


def test_a_file_of_the_first_format_opens(page):
    page.locator("#import-file").set_input_files(ROOT / "tests/data" / "conversations-1.json")
    page.locator("#conversations a").click()
    expect(page.locator(".message")).to_contain_text(["Count to three.", "One, two, three."])
    expect(page.locator(".gain")).to_contain_text("2.1 times plain decoding, 41 s saved")


def test_the_servers_view_shows_and_cancels_another_clients_request_without_its_text(page, server):
    page.get_by_role("link", name="Server").click()
    expect(page.get_by_role("region", name="Models")).to_contain_text(re.compile("talker.*Lookup.*Loaded.*seer"))
    click(page, "Copy: OpenAI base URL")
    assert page.evaluate("navigator.clipboard.readText()") == f"{server.url}/v1"
    port = server.url.rpartition(":")[2]
    expect(page.get_by_role("region", name="Connect")).to_contain_text(f"launch codex --port {port} --model talker")

    server.stepper.steps_left = 6
    body = {"messages": [{"role": "user", "content": "A secret, forever"}]}
    requests = page.get_by_role("region", name="Requests")
    with ThreadPoolExecutor(1) as client:
        outcome = client.submit(server.http.post, "/v1/chat/completions", json=body)
        expect(requests).to_contain_text(re.compile(r"Writing: \d+ tokens so far"))
        expect(page.get_by_role("region", name="Speed")).to_contain_text("tokens/s")
        assert not re.search("secret|tick", server.http.get("/page/state").text)
        click(requests, "Cancel")
        response = outcome.result()
    assert response.status_code == 410 and "cancelled" in response.json()["error"]["message"]
    expect(requests).to_contain_text("Nothing is running")


def test_the_page_asks_for_the_key(page, server):
    page.goto(server.keyed_url)
    field = page.get_by_label("Enter the key")
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    field.fill(server.key)
    field.press("Enter")
    expect(ask(page, "markdown").locator("h1")).to_have_text("Title")
    assert "mlxspec-key" not in page.evaluate("Object.keys(localStorage)")


def tab_to(page, name, key="Tab"):
    for _ in range(40):
        page.keyboard.press(key)
        if name in page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"):
            return
    pytest.fail(f"the keyboard does not reach {name}")


def test_it_fits_a_phone_in_the_dark_and_needs_only_the_keyboard(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 24)")
    overflow = "[...document.querySelectorAll('body, #scroller, #server')].map((e) => e.scrollWidth - e.clientWidth)"
    tab_to(page, "Edit some code", "Shift+Tab")
    assert page.evaluate(overflow) == [0, 0, 0]
    page.keyboard.press("Enter")
    last_reply(page, 1)
    tab_to(page, "The reply's tokens", "Shift+Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("Round 1")
    assert page.evaluate(overflow) == [0, 0, 0]
    tab_to(page, "Conversations", "Shift+Tab")
    page.keyboard.press("Enter")
    tab_to(page, "Server")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Memory")).to_be_visible()
    expect(page.get_by_role("navigation")).to_be_hidden()
    assert page.evaluate(overflow) == [0, 0, 0]
