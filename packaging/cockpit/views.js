// Answers as elements. Text only ever becomes a text node, so no name or log line can be markup.

const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "text"]);

export function element(tag, attributes, ...children) {
    const made = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) {
        if (typeof value === "function") made.addEventListener(name, value);
        else if (value !== false) made.setAttribute(name, value);
    }
    made.append(...children.flat().filter(child => child !== null && child !== false));
    return made;
}

const size = bytes => bytes === null ? "unknown" : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
const tokens = count => count % 1024 ? String(count) : `${count / 1024}k`;
const quiet = text => element("p", { class: "quiet" }, text);
const label = (text, tone = "") => element("span", { class: `label ${tone}` }, text);

export function finding(it) {
    return element("div", { class: `finding ${it.severity}` },
        element("strong", {}, `${it.severity}: ${it.code}`),
        element("div", { class: "lines" }, it.message),
        it.fix ? element("div", { class: "quiet" }, `Fix: ${it.fix}`) : null);
}

export const findings = list => list.length ? list.map(finding) : [quiet("Nothing is wrong.")];

function bar(title, parts, sum, total, scale) {
    const segments = parts.filter(part => part.bytes).map(part => {
        const segment = element("span", { class: `shade-${part.shade}`, title: `${part.name}: ${size(part.bytes)}` });
        segment.style.width = `${100 * part.bytes / scale}%`;
        return segment;
    });
    const text = sum === null ? "unknown" : `${size(sum)}, ${Math.round(100 * sum / total)}%`;
    return element("div", { class: "meter" },
        element("span", {}, title),
        element("div", { class: "bar", role: "img", "aria-label": `${title}: ${text} of ${size(total)}` }, segments),
        element("span", { class: sum > total ? "over" : "" }, text));
}

function gpu(card) {
    const title = element("h3", {}, `GPU ${card.index}: ${card.name}, ${size(card.total_bytes)}`);
    if (!card.total_bytes) return element("div", {}, title, quiet("Its memory can't be read."));
    const claims = card.claims.map((it, place) => ({ ...it, shade: place % 5, bytes: it.size?.bytes ?? null }));
    const used = claims.map(it => ({ ...it, bytes: it.used_bytes }));
    used.push({ name: "others", shade: "other", bytes: Math.max(card.used_bytes - used.reduce((sum, it) => sum + it.bytes, 0), 0) });
    const scale = Math.max(card.total_bytes, card.claimed_bytes);
    return element("div", { class: "gpu" }, title,
        bar("Claimed", claims, card.claimed_bytes, card.total_bytes, scale),
        bar("Used", used, card.used_bytes, card.total_bytes, scale),
        element("ul", { class: "legend" }, claims.map(it => element("li", {},
            element("span", { class: `swatch shade-${it.shade}` }),
            `${it.name} claims ${size(it.bytes)}`,
            it.used_bytes === null ? ` (${it.note})` : `, uses ${size(it.used_bytes)}`))));
}

export const gpus = cards => cards.length ? cards.map(gpu) : [quiet("No GPU can be read.")];

const STATE_TONES = { serving: "good", failed: "bad", restarting: "bad", "not-answering": "bad", starting: "busy" };

export function profiles({ rows, fits, isBusy }, act) {
    if (!rows.length) return [quiet("There is no profile yet. Make one with: hostagent import --save SCRIPT")];
    const button = (text, row, name, request, title) => element("button", {
        type: "button", id: `${name}-${row.name}`, "aria-label": title, disabled: isBusy, click: () => act(name, request, title, text),
    }, text);
    const fit = row => ({ true: label("fits", "good"), false: label("doesn't fit", "bad") })[fits[row.name]] ?? label("unknown");
    return [element("table", {},
        element("thead", {}, element("tr", {},
            ["Profile", "Group", "Model", "Context", "State", "Memory", "Action"].map(it => element("th", { scope: "col" }, it)))),
        element("tbody", {}, rows.map(row => element("tr", {},
            element("th", { scope: "row" }, row.name, row.description ? element("div", { class: "quiet" }, row.description) : null),
            element("td", {}, row.group ?? ""),
            element("td", {}, row.model ?? row.image ?? ""),
            element("td", {}, row.context ? tokens(row.context) : ""),
            element("td", {}, label(row.state, STATE_TONES[row.state]), row.file === "valid" ? null : label(`file ${row.file}`, "bad")),
            element("td", {}, fit(row)),
            element("td", {}, row.committed && row.state === "serving"
                ? button("Roll back", row, "rollback", { profile: row.name }, `Roll back from ${row.name}`)
                : row.file === "valid" && button("Switch", row, "switch", { profile: row.name }, `Switch to ${row.name}`))))))];
}

function chart(points) {
    const [left, right, top, bottom] = [44, 440, 10, 130];
    const most = Math.max(...points.flatMap(it => [it.decode.old, it.decode.new])) * 1.1;
    const x = place => left + 20 + (right - left - 40) * place / Math.max(points.length - 1, 1);
    const y = speed => bottom - (bottom - top) * speed / most;
    const said = points.map(it => `at ${tokens(it.context)} from ${it.decode.old.toFixed(1)} to ${it.decode.new.toFixed(1)}`);
    return element("svg", { viewBox: "0 0 450 152", role: "img", "aria-label": `Tokens a second: ${said.join("; ")}` },
        [0, most / 2, most].flatMap(speed => [
            element("line", { x1: left, x2: right, y1: y(speed), y2: y(speed) }),
            element("text", { x: left - 6, y: y(speed) + 4, "text-anchor": "end" }, speed.toFixed(0))]),
        points.map((it, place) => element("text", { x: x(place), y: bottom + 17, "text-anchor": "middle" }, tokens(it.context))),
        ["old", "new"].flatMap(side => [
            element("polyline", { class: side, points: points.map((it, place) => `${x(place)},${y(it.decode[side])}`).join(" ") }),
            ...points.map((it, place) => element("circle", { class: side, cx: x(place), cy: y(it.decode[side]), r: 3 }))]));
}

export function speeds(upgrade) {
    const points = upgrade?.comparison.points.filter(it => it.decode) ?? [];
    if (!points.length) return [quiet("No upgrade has been measured yet.")];
    const outcome = upgrade.outcome === "done" ? "kept" : upgrade.outcome;
    return [
        element("h3", {}, `${upgrade.profile}: speed ${upgrade.comparison.verdict}, image ${outcome}`),
        chart(points),
        element("ul", { class: "legend" },
            element("li", {}, element("span", { class: "swatch shade-other" }), "Before"),
            element("li", {}, element("span", { class: "swatch shade-0" }), "After"),
            element("li", { class: "quiet" }, "Decoded tokens a second, against context")),
    ];
}
