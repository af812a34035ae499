// The speed that clients got over time, and the evidence of the last upgrade.

import { element, finding, quiet, table, tokens, when } from "./elements.js";

const [LEFT, TOP, BOTTOM, HEIGHT] = [44, 22, 140, 162];

const share = part => `${part > 0 ? "+" : ""}${(100 * part).toFixed(1)}%`;
const speed = value => value.toFixed(value < 100 ? 1 : 0);

function whatChanged(change) {
    if (change.profile !== change.previous_profile) return `${change.kind} to ${change.profile}`;
    return `${change.kind} of ${change.profile}, which changed ${change.changes.map(difference => difference.key).join(", ")}`;
}

function chart({ points, switches }, width) {
    const times = [...points.map(point => point.at), ...switches.map(change => change.started_at)];
    const [first, last, most] = [Math.min(...times), Math.max(...times), 1.1 * Math.max(...points.map(point => point.decode_tps))];
    const x = at => LEFT + 8 + (width - LEFT - 24) * (last > first ? (at - first) / (last - first) : 0.5);
    const y = value => BOTTOM - (BOTTOM - TOP) * value / most;
    const day = at => new Date(at * 1000).toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
    const said = `From ${speed(points[0].decode_tps)} to ${speed(points.at(-1).decode_tps)} tokens per second, with ${switches.length} change(s)`;
    const isApart = (change, next) => !next || x(next.started_at) - x(change.started_at) > 14;
    // Thousands of points would only hide each other.
    const shown = points.filter((_, place) => (points.length - 1 - place) % Math.ceil(points.length / width) === 0);
    return element("svg", { width, height: HEIGHT, role: "img", "aria-label": said },
        [0, most / 2, most].map(value => [
            element("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
            element("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, value.toFixed(0))]),
        element("text", { x: LEFT, y: BOTTOM + 17 }, day(first)),
        element("text", { x: width, y: BOTTOM + 17, "text-anchor": "end" }, day(last)),
        switches.map((change, place) => [
            element("line", { class: "mark", x1: x(change.started_at), x2: x(change.started_at), y1: TOP - 6, y2: BOTTOM }),
            isApart(change, switches[place + 1]) && element("text", { x: x(change.started_at), y: TOP - 10, "text-anchor": "middle" }, String(place + 1))]),
        shown.map(point => element("circle", { cx: x(point.at), cy: y(point.decode_tps), r: 2.5 },
            element("title", {}, `${when(point.at)}: ${speed(point.decode_tps)} tokens per second`))));
}

export function timeline({ groups, width }) {
    if (!groups.length) return quiet("No speed has been measured from real traffic yet.");
    return [
        groups.map(group => [
            element("h3", {}, group.group),
            chart(group, width),
            element("ol", { class: "quiet" }, group.switches.map(change => element("li", {}, `${when(change.started_at)}: ${whatChanged(change)}`)))]),
        quiet("Tokens per second for one request, as clients got them. Longer contexts and more clients lower it."),
    ];
}

export function evidence({ comparison, checks }) {
    const cell = change => change && `${speed(change.old)} → ${speed(change.new)} (${share(change.change)}, noise ${(100 * change.noise).toFixed(1)}%)`;
    return [
        checks?.length && element("ul", {}, checks.map(check => element("li", {}, check))),
        comparison && table(["Context", "Decoding, tokens/s", "Prefill, tokens/s", "Verdict"],
            comparison.points.map(point => [tokens(point.context), cell(point.decode), cell(point.prefill), point.verdict])),
    ];
}

export function lastUpgrade(upgrade) {
    if (!upgrade) return quiet("No upgrade has been measured yet.");
    const outcome = upgrade.outcome === "done" ? "kept" : upgrade.outcome;
    return [
        element("h3", {}, `${upgrade.profile}: speed ${upgrade.comparison.verdict}, image ${outcome}`),
        quiet(when(upgrade.ended_at)),
        evidence(upgrade),
        upgrade.comparison.findings.map(finding),
    ];
}
