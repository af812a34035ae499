// Keeps the page up to date, and follows a switch.

import * as daemon from "./daemon.js";
import * as views from "./views.js";

const REFRESH_MS = 3000;
// A plan reads models' headers, so it is asked for less often.
const PLAN_MS = 60000;
const OUTCOMES = {
    done: "Done.", unchanged: "It was serving already.", refused: "Refused. Nothing was changed.",
    cancelled: "Cancelled. Nothing was changed.", "rolled-back": "Rolled back: the earlier model is serving again.",
};

const byId = id => document.getElementById(id);
const shown = new Map();
let plan = { fits: {}, askedAt: -Infinity };
let operation = null;

// Only what changed is drawn again, and the keyboard keeps its place.
function show(id, data, view) {
    const key = JSON.stringify(data);
    if (shown.get(id) === key) return;
    shown.set(id, key);
    const focused = byId(id).contains(document.activeElement) && document.activeElement.id;
    byId(id).replaceChildren(...view(data));
    if (focused) byId(focused)?.focus();
}

async function refreshPlan() {
    plan.askedAt = performance.now();
    const answer = await daemon.get("/v1/plan").catch(() => ({ profiles: [] }));
    plan.fits = Object.fromEntries(answer.profiles.map(it => [it.name, it.fits]));
}

async function refreshLogs(rows) {
    const [choice, logs] = [byId("log-profile"), byId("logs")];
    const chosen = choice.value;
    show("log-profile", rows.map(it => it.name), names => [
        views.element("option", { value: "" }, "The running profile"),
        ...names.map(name => views.element("option", { selected: name === chosen }, name))]);
    const text = await daemon.lines("/v1/logs", { lines: 200, ...(choice.value && { profile: choice.value }) }).then(
        lines => lines.map(it => `${new Date(it.time * 1000).toLocaleTimeString()}  ${it.message}`).join("\n"),
        error => error.message);
    const wasAtEnd = logs.scrollHeight - logs.scrollTop - logs.clientHeight < 8;
    show("logs", text, it => [it]);
    if (wasAtEnd) logs.scrollTop = logs.scrollHeight;
}

async function refresh() {
    try {
        const [status, { profiles }, { upgrade }] = await Promise.all(["status", "profiles", "speeds"].map(it => daemon.get(`/v1/${it}`)));
        if (performance.now() - plan.askedAt > PLAN_MS) refreshPlan();
        const isBusy = Boolean(operation || status.switch);
        const silent = status.groups.filter(it => it.state === "not-answering").map(it => it.profile);
        const rows = profiles.map(it => silent.includes(it.name) ? { ...it, state: "not-answering" } : it);
        show("profiles", { rows, fits: plan.fits, isBusy }, it => views.profiles(it, act));
        show("gpus", status.gpus, views.gpus);
        show("findings", status.findings, views.findings);
        show("speeds", upgrade, views.speeds);
        byId("problem").hidden = true;
        await refreshLogs(profiles);
    } catch (error) {
        byId("problem").textContent = error.message;
        byId("problem").hidden = false;
    }
}

function confirmed(title, verb) {
    const dialog = byId("confirm");
    byId("confirm-title").textContent = `${title}?`;
    byId("confirm-yes").textContent = verb;
    dialog.returnValue = "";
    dialog.showModal();
    return new Promise(resolve => dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }));
}

async function act(name, request, title, verb) {
    if (!await confirmed(title, verb)) return;
    const add = (content, kind = "") => byId("steps").appendChild(views.element("li", { class: kind }, content));
    const said = new Set();
    const addFinding = it => said.has(it.message) || (said.add(it.message), add(views.finding(it), "plain"));
    let step = null;
    let hasEnded = false;
    byId("operation-title").textContent = title;
    byId("steps").replaceChildren();
    byId("operation").hidden = byId("cancel").hidden = false;
    byId("operation-title").focus();
    operation = {};

    await daemon.post(`/v1/${name}`, request, event => {
        if (event.event === "accepted") operation.key = event.operation;
        if (event.event === "step") step = add(event.expected_s ? `${event.text} (took ${Math.round(event.expected_s)} s last time)` : event.text);
        if (event.event === "finding") addFinding(event.finding);
        if (event.event === "transfer") {
            const bar = step.querySelector("progress") ?? step.appendChild(views.element("progress", { "aria-label": event.label }));
            Object.assign(bar, { max: event.total_bytes, value: event.done_bytes });
        }
        if (event.event === "result") {
            hasEnded = true;
            event.result.findings.forEach(addFinding);
            add(OUTCOMES[event.result.outcome] ?? (event.result.outcome ? "Failed." : OUTCOMES.refused), "plain outcome");
        }
    }).catch(() => {});
    if (!hasEnded) add("The connection was lost. The daemon carries on, and `hostagent history` will show the outcome.", "plain outcome");
    operation = null;
    byId("cancel").hidden = true;
    await refreshPlan();
    await refresh();
}

function followTheme() {
    const system = matchMedia("(prefers-color-scheme: dark)");
    const apply = event => {
        const style = event?.detail?.style ?? localStorage.getItem("shell:style") ?? "auto";
        document.documentElement.classList.toggle("dark", style === "dark" || (style === "auto" && system.matches));
    };
    system.addEventListener("change", apply);
    ["storage", "cockpit-style"].forEach(name => addEventListener(name, apply));
    apply();
}

followTheme();
byId("cancel").addEventListener("click", () => operation?.key && daemon.post(`/v1/operations/${operation.key}/cancel`));
byId("log-profile").addEventListener("change", refresh);
for (;;) {
    if (!cockpit.hidden) await refresh();
    await new Promise(resolve => setTimeout(resolve, REFRESH_MS));
}
