// Asks the model that is serving, as `hostagent ask` does.

import * as daemon from "./daemon.js";
import { byId, choices, element, finding, quiet } from "./elements.js";

let asking = null;

export function offer(groups, isStale) {
    const ready = groups.filter(group => group.state === "serving" || group.starts_on_request);
    choices("ask-group", ready.map(group => [group.name, `${group.name}: ${group.profile ?? "on demand"}`]));
    byId("ask-send").disabled = !asking && (isStale || !ready.length);
}

function figures(result) {
    const first = result.ttft_s === null ? "it said nothing" : `first token after ${result.ttft_s.toFixed(2)} s`;
    const speed = result.decode_tps ? `, ${result.output_tokens} tokens at ${result.decode_tps.toFixed(1)} tokens/s` : "";
    return `${result.profile}: ${first}${speed}${result.finish_reason === "length" ? ", cut off at the limit" : ""}`;
}

async function ask() {
    const [thoughts, answer] = ["quiet lines", "lines"].map(kind => element("div", { class: kind }));
    let ending = [quiet("The answer broke off.")];
    asking = new AbortController();
    byId("ask-send").textContent = "Stop";
    byId("ask-answer").replaceChildren(thoughts, answer);
    byId("ask-ending").replaceChildren(quiet("Waiting for the answer…"));
    await daemon.post("/v1/ask", { prompt: byId("ask-prompt").value, group: byId("ask-group").value }, event => {
        if (event.event === "text") (event.is_reasoning ? thoughts : answer).append(event.text);
        if (event.event === "result") ending = event.result.exit_code ? event.result.findings.map(finding) : [quiet(figures(event.result))];
    }, asking.signal).catch(error => {
        if (!ending[0].classList.contains("finding")) ending = [quiet(asking.signal.aborted ? "You stopped it." : error.message)];
    });
    asking = null;
    byId("ask-send").textContent = "Ask";
    byId("ask-ending").replaceChildren(...ending);
}

byId("ask").addEventListener("submit", event => {
    event.preventDefault();
    if (asking) asking.abort();
    else ask();
});
byId("ask-prompt").addEventListener("keydown", event => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !asking) {
        event.preventDefault();
        byId("ask-send").click();
    }
});
