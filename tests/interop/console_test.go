//go:build interop

package interop

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const consolePassword = "secret"

// defineHide adds hide(hidden) to a page. Headless Chromium hides no tab by itself.
const defineHide = `window.hide = (hidden) => {
	Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
	document.dispatchEvent(new Event("visibilitychange"));
}`

// A consoleSite is a proxy that has a console under /ops, and a tab that is open on that.
type consoleSite struct {
	*browser
	t     *testing.T
	etcd  *rig.Etcd
	proxy *rig.Proxy
	url   string
	// admin goes straight to etcd, and may do anything.
	admin *clientv3.Client
}

func openConsole(t *testing.T, auth bool, handler string, etcdFlags ...string) *consoleSite {
	t.Helper()
	c := &consoleSite{t: t, etcd: rig.StartEtcd(t, append(etcdFlags, "--bcrypt-cost=4")...)}
	c.admin = c.etcd.Client()
	if auth {
		rig.EnableAuth(t, c.admin, consolePassword)
		c.admin = c.clientAt(c.etcd.Addr, "root")
	}
	c.proxy = rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{c.etcd.Addr}, Cluster: "username root\npassword " + consolePassword,
		Handler: handler, Site: "etcd_console /ops*",
	})
	c.url = "http://" + c.proxy.Addr + "/ops"
	first := c.url
	if !auth {
		first = c.link()
	}
	c.browser = openPage(t, first)
	c.eval(t, `window.faults = [];
		for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
			addEventListener(type, e => faults.push(String(e.message ?? e.reason?.stack ?? e.violatedDirective)));
		}`)
	t.Cleanup(func() { require.Equal(t, "[]", c.eval(t, "window.faults ?? []")) })
	return c
}

func (c *consoleSite) link() string { return strings.TrimSpace(c.proxy.Run("console")) }

func (c *consoleSite) clientAt(addr, user string) *clientv3.Client {
	return rig.ClientWith(c.t, clientv3.Config{Endpoints: []string{addr}, Username: user, Password: consolePassword})
}

// addUser returns a client of the proxy that may use one prefix.
func (c *consoleSite) addUser(name, prefix string) *clientv3.Client {
	rig.AddUser(c.t, c.admin, rig.NewUser(name, consolePassword, rig.ReadWrite(prefix)))
	return c.clientAt(c.proxy.Addr, name)
}

func (c *consoleSite) logIn(user, password string) {
	c.t.Helper()
	c.fill(c.t, "[name=user]", user)
	c.fill(c.t, "[name=password]", password)
	c.enter(c.t)
}

// view opens a fragment, and waits until the view before has gone.
func (c *consoleSite) view(fragment string) {
	c.t.Helper()
	c.await(c.t, `!!document.querySelector("nav")`)
	c.eval(c.t, fmt.Sprintf(`new Promise(opened => { addEventListener("hashchange", () => opened(), {once: true}); location.hash = %q })`, fragment))
}

func (c *consoleSite) says(selector, text string) {
	c.t.Helper()
	c.await(c.t, fmt.Sprintf(`[...document.querySelectorAll(%q)].some(e => e.textContent.includes(%q))`, selector, text))
}

// fitsAPhone waits until the view has loaded, and requires that the page does not scroll sideways.
func (c *consoleSite) fitsAPhone() {
	c.t.Helper()
	c.await(c.t, `!document.querySelector("[aria-busy]")`)
	c.resize(c.t, 360, 740)
	require.Equal(c.t, "0", c.eval(c.t, `Math.max(0, document.documentElement.scrollWidth - document.documentElement.clientWidth)`), c.eval(c.t, "location.hash"))
	c.resize(c.t, 1200, 900)
}

// putAll takes keys and values in turn. Through the proxy, the console shows them at once.
func putAll(t *testing.T, client *clientv3.Client, pairs ...string) {
	t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		rig.Put(t, client, pairs[i], pairs[i+1])
	}
}

// openWatch returns a stream that, unlike clientv3's, does not come back once it is ended.
func openWatch(t *testing.T, client *clientv3.Client, prefix string) pb.Watch_WatchClient {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*browserTimeout)
	t.Cleanup(cancel)
	stream, err := pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)
	require.NoError(t, err)
	create := &pb.WatchCreateRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix))}
	require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	created, err := stream.Recv()
	require.NoError(t, err)
	require.False(t, created.Canceled, created.CancelReason)
	return stream
}

func TestConsoleOverview(t *testing.T) {
	c := openConsole(t, false, "")
	c.shows(t, "h1", "Ready")
	require.Equal(t, c.url+"/#/overview", c.eval(t, "location.href"))
	c.shows(t, "#members .badge", "leader", "in use")

	client := rig.Client(t, c.proxy.Addr)
	<-client.Watch(t.Context(), "/k", clientv3.WithCreatedNotify())
	rig.Eventually(t, "every chart but the lag's to show traffic", func() bool {
		putAll(t, client, "/k", "v")
		return c.eval(t, `[...document.querySelectorAll(".chart .first b")].slice(0, 5).every(e => parseFloat(e.textContent) > 0)`) == "true"
	})
	c.fitsAPhone()

	status, err := c.admin.Status(t.Context(), c.etcd.Addr)
	require.NoError(t, err)
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: status.Header.MemberId, Alarm: pb.AlarmType_NOSPACE}
	_, err = pb.NewMaintenanceClient(c.admin.ActiveConnection()).Alarm(t.Context(), alarm)
	require.NoError(t, err)
	c.says(".notice", "Alarm NOSPACE")

	c.etcd.Kill()
	c.shows(t, "h1", "Not ready")
	c.proxy.Kill()
	c.says(".notice", "The proxy does not answer")
	c.etcd.Start()
	c.proxy.Restart()
	c.shows(t, "h1", "Log in with a link")
	c.eval(t, fmt.Sprintf("location.href = %q", c.link()))
	c.shows(t, ":not(.stale) > h1", "Ready")
}

func TestConsoleIsSilentWhileHidden(t *testing.T) {
	c := openConsole(t, false, "")
	c.shows(t, "h1", "Ready")
	// With no timer and no request left, nothing could cause another request.
	c.eval(t, defineHide)
	c.eval(t, `
		window.timers = new Set();
		window.requests = [];
		const [set, clear, get] = [setTimeout, clearTimeout, fetch];
		window.setTimeout = (f, delay) => { const id = set(() => { timers.delete(id); f(); }, delay); timers.add(id); return id; };
		window.clearTimeout = (id) => { timers.delete(id); clear(id); };
		window.fetch = (url, options) => { requests.push({url, signal: options.signal}); return get(url, options); };`)
	c.view("#/clients")
	c.await(t, "timers.size == 2 && (hide(true), true)")
	before := c.eval(t, "requests.length")
	c.await(t, "timers.size == 0")
	require.Equal(t, before, c.eval(t, "requests.length"))
	c.eval(t, "hide(false)")
	c.await(t, "requests.length > "+before)

	c.view("#/tail")
	c.shows(t, "[role=status]", "Live")
	c.eval(t, "hide(true)")
	c.await(t, `requests.findLast(r => r.url.includes("tail")).signal.aborted && timers.size == 0`)
	c.eval(t, "hide(false)")
	c.says(".remark", "while the tail was stopped")
}

func TestConsoleClients(t *testing.T) {
	c := openConsole(t, true, "limit user:noisy {\nwrites 1\n}")
	noisy, quiet := c.addUser("noisy", "/app/"), c.addUser("quiet", "/app/")
	noisyWatch, quietWatch := openWatch(t, noisy, "/app/jobs/"), openWatch(t, quiet, "/app/config/")
	openWatch(t, quiet, "/app/other/")
	for _, client := range []*clientv3.Client{quiet, noisy} {
		session, err := concurrency.NewSession(client, concurrency.WithContext(t.Context()))
		require.NoError(t, err)
		rig.Eventually(t, "a place in the lock's queue", func() bool {
			_, err := client.Put(t.Context(), fmt.Sprintf("/app/lock/%x", session.Lease()), "", clientv3.WithLease(session.Lease()))
			return err == nil
		})
	}
	rig.Eventually(t, "a refusal", func() bool {
		_, err := noisy.Put(t.Context(), "/app/counter", "1")
		return err != nil
	})

	c.logIn("root", consolePassword)
	c.activate(t, "nav a", "Clients")
	const names = "#clients td:first-child > a"
	c.fill(t, "[type=search]", "user:")
	c.activate(t, "th button", "Watches")
	c.shows(t, names, "user:quiet", "user:noisy")
	c.activate(t, "th button", "Refused")
	c.shows(t, names, "user:noisy", "user:quiet")
	c.shows(t, "th[aria-sort] :focus", "Refused")
	c.await(t, `["match=user%3A", "order=refused"].every(part => location.hash.includes(part))`)
	c.fitsAPhone()

	c.activate(t, names, "user:quiet")
	c.shows(t, "#leases .badge", "held")
	c.eval(t, "history.back()")
	c.activate(t, names, "user:noisy")
	c.shows(t, "#refusals code", "writes")
	c.shows(t, "#watches a", "/app/jobs/")
	c.shows(t, "#leases .badge", "waiting")
	c.fitsAPhone()

	c.activate(t, "#disconnect", "")
	c.shows(t, "dialog[open] :focus", "Cancel")
	c.enter(t)
	c.shows(t, "dialog[open]")
	putAll(t, c.admin, "/app/jobs/1", "")
	_, err := noisyWatch.Recv()
	require.NoError(t, err)

	c.activate(t, "#disconnect", "")
	c.activate(t, "dialog button", "Disconnect")
	c.says("#outcome", "Ended")
	// The stream is told its position before it ends.
	for err == nil {
		_, err = noisyWatch.Recv()
	}
	require.ErrorContains(t, err, "Unavailable")
	putAll(t, c.admin, "/app/config/1", "")
	_, err = quietWatch.Recv()
	require.NoError(t, err)
}

func TestConsoleKeys(t *testing.T) {
	c := openConsole(t, false, "")
	c.view("#/keys")
	c.says("#tree", "There is no key")
	client := rig.Client(t, c.proxy.Addr)
	const key = "/app/config/limits"
	putAll(t, client, key, "first life", "/app/blob", "\x00\x01binary", "/jobs/1", strings.Repeat("x", 1000))
	_, err := client.Delete(t.Context(), key)
	require.NoError(t, err)
	putAll(t, client, key, `{"id":12345678901234567890,"rate":10,"tags":[]}`, key, `{"id":12345678901234567890,"rate":25,"tags":[]}`)
	openWatch(t, client, "/app/")

	c.activate(t, "#tree button", "Refresh")
	c.shows(t, "#tree a", "/jobs/", "/app/")
	c.activate(t, "#tree tr:nth-child(2) button", "")
	c.shows(t, "#tree a", "/jobs/", "/app/", "config/", "blob")
	c.says("#hot", key)
	c.await(t, `!!document.querySelector("#tree .meter.warm")`)
	c.fitsAPhone()
	c.activate(t, "#tree a", "config/")
	c.activate(t, "#tree a", "limits")

	c.shows(t, "pre.value", "{\n  \"id\": 12345678901234567890,\n  \"rate\": 25,\n  \"tags\": []\n}")
	c.shows(t, "#watches a", "ip:127.0.0.1", "/app/")
	c.shows(t, ".change .badge", "version 2", "created", "deleted", "created")
	c.shows(t, ".history li:first-child :is(del, ins)", `  "rate": 10,`, `  "rate": 25,`)
	c.shows(t, ".history mark", "10", "25")
	c.fitsAPhone()
	c.activate(t, ".choices button", "Text")
	c.shows(t, "pre.value", `{"id":12345678901234567890,"rate":25,"tags":[]}`)
	c.activate(t, ".history li:last-child a", "Revision")
	c.shows(t, "pre.value", "first life")
	c.activate(t, ".choices button", "JSON")
	c.says("#value", "This is not JSON")

	c.view("#/key?key=/app/blob")
	c.shows(t, "pre.value", fmt.Sprintf("000000  %-47s  ..binary", "00 01 62 69 6e 61 72 79"))
	c.fitsAPhone()

	for i := range 30 {
		putAll(t, client, "/often", fmt.Sprint("value ", i))
	}
	c.view("#/keys")
	c.fill(t, ".finder input", "/often")
	c.activate(t, ".finder button", "Open key")
	c.activate(t, "#history button", "Look further back")
	c.await(t, `document.querySelectorAll(".history ins").length == 30 && document.querySelectorAll(".history del").length == 29`)

	c.view("#/keys?prefix=/jobs/")
	c.activate(t, "a", "Live tail")
	c.shows(t, "[role=status]", "Live")
	putAll(t, client, "/app/elsewhere", "", "/jobs/2", "queued")
	_, err = client.Delete(t.Context(), "/jobs/1")
	require.NoError(t, err)
	c.shows(t, "#tail td:nth-child(n+3)", "/jobs/1", "deleted", "/jobs/2", "queued")
	c.fitsAPhone()
	c.activate(t, "button", "Pause")
	c.shows(t, "[role=status]", "Paused")
	c.activate(t, "button", "Resume")
	c.says(".remark", "while the tail was stopped")
}

func TestConsoleShowsHostileStringsAsText(t *testing.T) {
	const (
		markup = `<img src=x onerror="ran=1"><script>ran=1<\script>&amp;`
		name   = markup + "\x1b[31m\u202e\u200b\n"
		// The key and the value also have bytes that are not UTF-8, among some that are.
		raw       = name + "\xffé\xed\xa0\x80"
		nameShown = markup + `\x1b[31m\u{202e}\u{200b}\n`
		rawShown  = nameShown + `\xffé\xed\xa0\x80`
	)
	c := openConsole(t, true, "")
	client := c.addUser(name, "/h/")
	c.logIn("root", consolePassword)
	harmless := func() {
		t.Helper()
		c.fitsAPhone()
		require.Equal(t, "false", c.eval(t, `!!(window.ran || document.querySelector("body img, body script") || /[\x1b\u202e\u200b\ufffd]/.test(document.body.textContent))`))
	}

	c.view("#/tail?prefix=/h/")
	c.shows(t, "[role=status]", "Live")
	putAll(t, client, "/h/"+raw, raw)
	c.shows(t, "#tail code", "/h/"+rawShown, rawShown)
	harmless()

	openWatch(t, client, "/h/"+raw)
	lease, err := client.Grant(t.Context(), 600)
	require.NoError(t, err)
	_, err = client.Put(t.Context(), fmt.Sprintf("/h/%s/%x", raw, lease.ID), "", clientv3.WithLease(lease.ID))
	require.NoError(t, err)
	c.says("#tail", rawShown+"/")
	c.activate(t, "#tail tr:last-child a", "")
	c.activate(t, ".choices button", "Text")
	c.shows(t, "h1", "/h/"+rawShown)
	c.shows(t, "pre.value", strings.Replace(rawShown, `\n`, "\n", 1))
	// The tail may still be listed too, before it.
	c.shows(t, "#watches tr:last-child a", "user:"+nameShown, "/h/"+rawShown)
	harmless()

	c.activate(t, "#watches a", "user:")
	c.shows(t, "h1", "user:"+nameShown)
	c.shows(t, "#leases td:nth-child(3) code", "/h/"+rawShown)
	c.says(".facts", "Calls")
	harmless()
	c.view("#/clients")
	c.says("#clients", nameShown)
	harmless()
	c.view("#/keys?prefix=/h/")
	c.shows(t, "#tree a", rawShown, rawShown+"/")
	harmless()
	c.view("#/key?key=" + strings.ReplaceAll(url.QueryEscape(raw), "+", "%20") + "%&as=constructor")
	c.shows(t, "h1", rawShown+"%")
	harmless()
}

func TestConsoleShowsAUserOnlyItsKeys(t *testing.T) {
	c := openConsole(t, true, "")
	putAll(t, c.admin, "/theirs/key", "not for ann")
	putAll(t, c.addUser("ann", "/ann/"), "/ann/key", "hers")
	c.logIn("ann", "wrong")
	c.says("[role=alert]", "no user with that name and password")
	c.logIn("ann", consolePassword)
	c.shows(t, "nav a", "Keys")
	c.shows(t, "#tree a", "/ann/")
	require.Equal(t, `["",0,0]`, c.eval(t, "[document.cookie, localStorage.length, sessionStorage.length]"))

	c.view("#/key?key=/theirs/key")
	c.fitsAPhone()
	c.says(".notice", `etcd does not let "ann" read`)
	require.NotContains(t, c.eval(t, "document.body.textContent"), "not for ann")
	c.view("#/clients")
	c.shows(t, "h1", "For the root role")
	c.view("#/key?key=/ann/key")
	c.shows(t, "pre.value", "hers")
	c.shows(t, "#watches")

	c.activate(t, "header button", "Log out")
	c.shows(t, "h1", "Log in")
	require.Equal(t, "401", c.eval(t, `fetch("api/session").then(reply => reply.status)`))
	c.logIn("ann", consolePassword)
	c.shows(t, "pre.value", "hers")

	c.view("#/tail")
	c.shows(t, "[role=status]", "Live")
	_, err := c.admin.UserDelete(t.Context(), "ann")
	require.NoError(t, err)
	c.shows(t, "h1", "Log in")
}

func TestAnotherSiteCannotDisconnectAClient(t *testing.T) {
	for name, auth := range map[string]bool{"user:root": true, "ip:127.0.0.1": false} {
		t.Run(name, func(t *testing.T) {
			c := openConsole(t, auth, "")
			watch := openWatch(t, c.clientAt(c.proxy.Addr, "root"), "/k")
			if auth {
				c.logIn("root", consolePassword)
			}
			c.shows(t, "h1", "Ready")
			other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				_, _ = fmt.Fprint(w, `<!doctype html><form method="post"></form>`)
			}))
			defer other.Close()
			disconnect := c.url + "/api/disconnect?client=" + name

			// Another port of the same host is the same site, so the browser sends the cookie from there.
			for _, origin := range []string{other.URL, strings.Replace(other.URL, "127.0.0.1", "localhost", 1)} {
				c.load(t, origin)
				c.eval(t, fmt.Sprintf(`Promise.allSettled(["POST", "GET"].map(method => fetch(%q, {method, mode: "no-cors", credentials: "include"}))).then(() => {})`, disconnect))
				submit := fmt.Sprintf(`Object.assign(document.forms[0], {action: %q}).submit()`, disconnect)
				c.leave(t, func() { c.try(t, "Runtime.evaluate", map[string]any{"expression": submit}, new(struct{})) })
				c.says("body", "Only the console's own page")
			}
			putAll(t, c.admin, "/k", "v")
			_, err := watch.Recv()
			require.NoError(t, err)

			c.load(t, c.url+"/")
			require.Equal(t, `{"ended":1}`, c.eval(t, fmt.Sprintf(`fetch(%q, {method: "POST"}).then(reply => reply.text())`, disconnect)))
		})
	}
}
