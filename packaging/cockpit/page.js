// Keeps the page in line with the daemon, and says so when it can't.

import * as daemon from "./daemon.js";
import { byId, element, finding, prose, quiet, show, when } from "./elements.js";
import { groups, profiles } from "./groups.js";
import { history } from "./history.js";
import * as logs from "./logs.js";
import { gpus } from "./memory.js";
import * as operations from "./operations.js";
import * as prompt from "./prompt.js";
import { lastUpgrade, timeline } from "./speeds.js";

const [REFRESH_MS, STALE_MS] = [2000, 12000];
// A plan reads models' headers, so it is asked for only this often, unless what it rests on has changed.
const SLOW_MS = 60000;
const GIB = 2 ** 30;

let known = { operations: [], history: { switches: [], crashes: [] }, seenAt: Date.now() };
let slow = { askedAt: -Infinity };
let problem = null;
let wake = () => {};

function act(action) {
    operations.begin(action, known.history.switches[0]?.id ?? 0, isNews => {
        draw();
        if (isNews) wake();
    });
}

function holdButton({ isHeld, isStale }) {
    const action = isHeld
        ? { route: "resume", title: "Lift the hold", verb: "Lift it", effect: "The models that start at boot start now." }
        : { route: "hold", title: "Hold for maintenance", verb: "Hold", effect: "Every model stops. Nothing starts until you lift the hold, not even at boot." };
    return element("button", { type: "button", id: "hold-button", disabled: isStale, click: () => act({ ...action, request: {} }) }, action.title);
}

function draw() {
    const { status, seenAt } = known;
    const isStale = Boolean(problem) || Date.now() - seenAt > STALE_MS;
    document.body.classList.toggle("stale", isStale);
    byId("problem").hidden = !isStale;
    byId("content").hidden = !status;
    const age = status ? ` What you see is from ${when(seenAt / 1000)}, and may no longer be true.` : "";
    show("problem", isStale && `${problem ?? "hostagent doesn't answer."}${age}`, text => text && prose(text));
    operations.draw(known, isStale);
    if (!status) return;

    const shared = { isStale, isHeld: Boolean(status.maintenance), busyGroups: known.operations.map(operation => operation.group) };
    // Counts of requests and the seconds would redraw the cards all the time.
    const steady = status.groups.map(group => ({ ...group, gateway: Boolean(group.gateway) }));
    show("whose", status.mode, mode => `hostagent ${status.version}, ${mode === "system" ? "the system's daemon" : "your own daemon"}`);
    show("hold", shared, holdButton);
    show("groups", { ...shared, groups: steady, time: Math.ceil(status.time / 20) * 20 }, view => groups(view, act));
    show("profiles", { ...shared, groups: steady, rows: known.profiles, plan: slow.plan, check: slow.check }, view => profiles(view, act));
    show("findings", { list: status.findings, isStale }, ({ list }) => (
        list.length ? list.map(finding) : quiet(isStale ? "What is wrong now isn't known." : "Nothing is wrong.")));
    show("gpus", status.gpus, gpus);
    show("history", known.history, history);
    if (slow.speeds) {
        show("timeline", { groups: slow.speeds.timeline, width: byId("timeline").clientWidth }, timeline);
        show("upgrade", slow.speeds.upgrade, lastUpgrade);
    }
    logs.offer(status.groups, known.profiles);
    prompt.offer(status.groups, isStale);
}

async function refreshSlow() {
    const memory = known.status.gpus.map(card => Math.round(4 * card.used_bytes / GIB));
    const basis = JSON.stringify([memory, known.profiles, known.history.switches[0]?.outcome, known.history.switches[0]?.id]);
    if (slow.isAsking || (basis === slow.basis && Date.now() - slow.askedAt < SLOW_MS)) return;
    slow.isAsking = true;
    const [plan, check, speeds] = await Promise.all(["plan", "check", "speeds"].map(route => daemon.get(`/v1/${route}`).catch(() => null)));
    slow = { plan, check, speeds: speeds ?? slow.speeds, basis, askedAt: Date.now() };
    draw();
}

async function refresh() {
    try {
        const seenAt = Date.now();
        const answers = await Promise.all(["status", "profiles", "operations", "history"].map(route => daemon.get(`/v1/${route}`)));
        const [status, { profiles: rows }, { operations: inFlight }, past] = answers;
        known = { status, profiles: rows, operations: inFlight, history: past, seenAt };
        problem = null;
    } catch (error) {
        problem = error.message;
    }
    draw();
    if (!problem) {
        refreshSlow();
        await logs.refresh();
    }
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
// A daemon that hangs ends no request, so age alone must be able to mark the page.
setInterval(draw, 1000);
for (;;) {
    const pause = new Promise(resolve => { wake = resolve; });
    if (!cockpit.hidden) await refresh();
    setTimeout(wake, REFRESH_MS);
    await pause;
}
