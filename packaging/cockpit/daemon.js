// The control socket, through Cockpit's bridge and with the privileges of whoever logged in.

let connection = null;

// A user's own hostagent comes before the system's, as on the command line.
async function connect() {
    const user = await cockpit.user();
    const own = cockpit.http({ unix: `/run/user/${user.id}/hostagent.sock` });
    try {
        await own.get("/v1/profiles");
        return own;
    } catch {
        return cockpit.http({ unix: "/run/hostagent.sock", superuser: "try" });
    }
}

function explained(body) {
    try {
        return new Error(JSON.parse(body).findings.map(it => `${it.message} ${it.fix}`).join(" "));
    } catch {
        connection = null;
        // The bridge reports a missing socket and a forbidden one alike.
        return new Error("Can't reach hostagent. Turn on administrative access or join the group hostagent, "
            + "and check that it runs: systemctl enable --now hostagent");
    }
}

async function request(options, onChunk) {
    const client = await (connection ??= connect());
    return new Promise((resolve, reject) => {
        const sent = client.request({ body: "", ...options });
        if (onChunk) sent.stream(onChunk);
        sent.done(resolve).fail((_, body) => reject(explained(body)));
    });
}

export const get = async (path, params) => JSON.parse(await request({ method: "GET", path, params }));

export async function lines(path, params) {
    const text = await request({ method: "GET", path, params });
    return text.split("\n").filter(Boolean).map(line => JSON.parse(line));
}

export function post(path, body = {}, onEvent = () => {}) {
    let pending = "";
    return request({ method: "POST", path, body: JSON.stringify(body) }, chunk => {
        const complete = (pending + chunk).split("\n");
        pending = complete.pop();
        complete.filter(Boolean).forEach(line => onEvent(JSON.parse(line)));
    });
}
