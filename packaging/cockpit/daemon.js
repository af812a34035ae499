// The control socket, through Cockpit's bridge and with the privileges of whoever logged in.

const SYSTEM_SOCKET = "/run/hostagent.sock";
const ANSWER_MS = 30000;

let connection = null;

export class Unreachable extends Error {}

const passes = (...test) => cockpit.spawn(["test", ...test], { superuser: "try" }).then(() => true, () => false);

// A user's own hostagent comes before the system's, as on the command line.
async function connect() {
    const own = `/run/user/${(await cockpit.user()).id}/hostagent.sock`;
    if (await passes("-S", own)) return { client: cockpit.http({ unix: own }), systemctl: "systemctl --user" };
    return { client: cockpit.http({ unix: SYSTEM_SOCKET, superuser: "try" }), systemctl: "sudo systemctl", isSystem: true };
}

// The bridge reports a socket that nobody serves and a forbidden one alike.
async function explained(problem, body, { systemctl, isSystem }) {
    try {
        return new Error(JSON.parse(body).findings.map(finding => `${finding.message} ${finding.fix}`).join(" "));
    } catch {
        connection = null;
    }
    if (problem?.problem === "timeout") return new Unreachable(`hostagent doesn't answer. See \`${systemctl} status hostagent\`.`);
    if (isSystem && await passes("-S", SYSTEM_SOCKET, "-a", "!", "-w", SYSTEM_SOCKET)) {
        return new Unreachable("You may not use hostagent. Turn on administrative access, or join the group `hostagent`.");
    }
    return new Unreachable(`hostagent isn't running. Start it with \`${systemctl} enable --now hostagent\`.`);
}

async function request(options, { onChunk, signal } = {}) {
    const current = await (connection ??= connect());
    return new Promise((resolve, reject) => {
        const sent = current.client.request({ body: "", ...options });
        signal?.addEventListener("abort", () => sent.close(signal.reason.name === "TimeoutError" ? "timeout" : "cancelled"));
        if (onChunk) sent.stream(onChunk);
        sent.done(resolve).fail((problem, body) => explained(problem, body, current).then(reject));
    });
}

const read = (path, params) => request({ method: "GET", path, params }, { signal: AbortSignal.timeout(ANSWER_MS) });

export const get = async (path, params) => JSON.parse(await read(path, params));

export const lines = async (path, params) => (await read(path, params)).split("\n").filter(Boolean).map(line => JSON.parse(line));

// An error is one object with no `event`, and arrives in the stream as the events do.
export function post(path, body = {}, onEvent = () => {}, signal = undefined) {
    let pending = "";
    const onChunk = chunk => {
        const complete = (pending + chunk).split("\n");
        pending = complete.pop();
        for (const told of complete.filter(Boolean).map(line => JSON.parse(line))) {
            onEvent(told.event || !told.findings ? told : { event: "result", result: told });
        }
    };
    return request({ method: "POST", path, body: JSON.stringify(body) }, { onChunk, signal });
}
