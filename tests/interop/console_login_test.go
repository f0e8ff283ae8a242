//go:build interop

package interop

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var screenshots = flag.String("screenshots", "", "a directory for pictures of the console's ways in")

const (
	secretValue = "the launch code"
	// loginEndsWithin is the promise.
	loginEndsWithin = 2 * time.Second
)

func (c *consoleSite) picture(name string) {
	if *screenshots != "" {
		c.screenshot(c.t, filepath.Join(*screenshots, name+".png"))
	}
}

// window opens a URL in another window of the same browser.
func (c *consoleSite) window(url string) *consoleSite {
	other := *c
	other.browser = c.openWindow(c.t, url)
	return &other
}

func (c *consoleSite) hasNoSecret() {
	c.t.Helper()
	require.NotContains(c.t, c.eval(c.t, "document.documentElement.textContent"), secretValue)
}

// timeThePrompt has the page note when it next asks for a login, so that a slow test does not count.
func (c *consoleSite) timeThePrompt() {
	c.eval(c.t, `window.prompted = new Promise(at => new MutationObserver(() => document.querySelector("form.login") && at(Date.now()))
		.observe(document.body, {childList: true, subtree: true})); undefined`)
}

func (c *consoleSite) promptedSoonAfter(end time.Time) {
	c.t.Helper()
	at, err := strconv.ParseInt(c.eval(c.t, "prompted"), 10, 64)
	require.NoError(c.t, err)
	took := time.UnixMilli(at).Sub(end)
	c.t.Logf("asked for a login after %v", took.Round(time.Millisecond))
	require.Less(c.t, took, loginEndsWithin)
	c.hasNoSecret()
}

// goAway opens another site, which puts the console in the back-forward cache.
func (c *consoleSite) goAway() {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "<!doctype html>away") }))
	c.t.Cleanup(other.Close)
	c.eval(c.t, `window.restored = undefined;
		addEventListener("pageshow", e => window.restored = {fromCache: e.persisted, text: document.body.textContent})`)
	c.load(c.t, other.URL)
}

// comeBack requires that the page is the one from the cache, and that it held no data when it came back.
func (c *consoleSite) comeBack() {
	c.t.Helper()
	c.try(c.t, "Runtime.evaluate", map[string]any{"expression": "history.back()"}, new(struct{}))
	// A page that was loaded anew has nothing of what goAway left in it.
	c.awaitDocument(c.t, `document.title.includes("console") && (!!window.restored || !("restored" in window))`)
	require.Equal(c.t, "true", c.eval(c.t, "window.restored?.fromCache"), "the back-forward cache is off")
	require.NotContains(c.t, c.eval(c.t, "restored.text"), secretValue)
}

func TestConsoleDropsItsDataWhenALoginEnds(t *testing.T) {
	const tokenLife = 8 * time.Second
	_, key, _ := rig.SelfSigned(t, "tokens")
	simple := openConsole(t, true, "")
	ways := []struct {
		name string
		// expiring says that the case needs an etcd whose tokens expire while they are in use.
		expiring bool
		role     string
		// end returns when the login ended.
		end func(c *consoleSite, user string) time.Time
	}{
		{name: "logout", end: func(c *consoleSite, _ string) time.Time {
			c.activate(c.t, "header button", "Log out")
			return time.Now()
		}},
		{name: "password", end: func(c *consoleSite, user string) time.Time {
			rig.Must(c.t)(c.admin.UserChangePassword(c.t.Context(), user, "another"))
			return time.Now()
		}},
		{name: "role", end: func(c *consoleSite, user string) time.Time {
			rig.Must(c.t)(c.admin.UserRevokeRole(c.t.Context(), user, user))
			return time.Now()
		}},
		{name: "root-role", role: "root", end: func(c *consoleSite, user string) time.Time {
			rig.Must(c.t)(c.admin.UserRevokeRole(c.t.Context(), user, "root"))
			return time.Now()
		}},
		{name: "expiry", expiring: true, end: func(c *consoleSite, _ string) time.Time { return c.tokenExpiry() }},
	}
	for _, way := range ways {
		t.Run(way.name, func(t *testing.T) {
			c := new(*simple)
			if way.expiring {
				c = openConsole(t, true, "", fmt.Sprintf("--auth-token=jwt,sign-method=HS256,priv-key=%s,ttl=%v", key, tokenLife))
			}
			c.t = t
			user, keyView := way.name, "#/key?key=/"+way.name+"/key"
			client := c.addUser(user, "/"+user+"/")
			if way.role != "" {
				rig.Must(t)(c.admin.UserGrantRole(t.Context(), user, way.role))
			}
			putAll(t, client, "/"+user+"/key", secretValue)
			value, cached, hidden, tail := c.window(c.url+"/"+keyView), c.window(c.url+"/"+keyView), c.window(c.url+"/"+keyView), c.window(c.url+"/#/tail")
			for _, w := range []*consoleSite{value, cached, hidden, tail} {
				defer w.try(t, "Page.close", nil, new(struct{}))
				w.shows(t, "h1", "Log in")
			}
			value.logIn(user, consolePassword)
			for _, w := range []*consoleSite{value, cached, hidden} {
				w.shows(t, "pre.value", secretValue)
			}
			tail.shows(t, "[role=status]", "Live")
			putAll(t, client, "/"+user+"/tailed", secretValue)
			tail.says("#tail", secretValue)
			cached.goAway()
			hidden.eval(t, defineHide+"; hide(true)")
			hidden.hasNoSecret()
			value.timeThePrompt()
			tail.timeThePrompt()

			ended := way.end(value, user)
			value.promptedSoonAfter(ended)
			tail.promptedSoonAfter(ended)
			value.picture("after-" + way.name)
			cached.comeBack()
			hidden.eval(t, "hide(false)")
			for _, w := range []*consoleSite{cached, hidden} {
				w.hasNoSecret()
				w.shows(t, "h1", "Log in")
			}
		})
	}
}

// tokenExpiry is when the JWT in the browser's cookie expires.
func (c *consoleSite) tokenExpiry() time.Time {
	var jar struct{ Cookies []struct{ Value string } }
	c.call(c.t, "Network.getCookies", map[string]any{"urls": []string{c.url + "/api/session"}}, &jar)
	require.Len(c.t, jar.Cookies, 1)
	claims := strings.Split(jar.Cookies[0].Value, ".")[2]
	seconds, err := strconv.ParseInt(c.eval(c.t, fmt.Sprintf(`JSON.parse(new TextDecoder().decode(Uint8Array.fromBase64(%q, {alphabet: "base64url"}))).exp`, claims)), 10, 64)
	require.NoError(c.t, err)
	return time.Unix(seconds, 0)
}

// No window is in view to see the login end, and the one that is hidden next finds the same user logged in.
func TestConsoleDropsAHiddenViewAtANewLogin(t *testing.T) {
	c := openConsole(t, true, "")
	putAll(t, c.addUser("ann", "/ann/"), "/ann/key", secretValue)
	c.logIn("ann", consolePassword)
	c.view("#/key?key=/ann/key")
	c.shows(t, "pre.value", secretValue)
	c.eval(t, defineHide+"; hide(true)")
	rig.Must(t)(c.admin.UserRevokeRole(t.Context(), "ann", "ann"))
	rig.Eventually(t, "the login to end", func() bool { return c.eval(t, `fetch("api/session").then(reply => reply.status)`) == "401" })

	other := c.window(c.url + "/")
	other.logIn("ann", consolePassword)
	other.shows(t, "nav a", "Keys")
	c.eval(t, "hide(false)")
	c.says(".notice", `etcd does not let "ann" read`)
	c.hasNoSecret()
}

func TestConsoleAsksForALoginAfterARestartWithoutEtcd(t *testing.T) {
	// A JWT outlasts a restart of etcd, so the page goes on by itself in the end.
	_, key, _ := rig.SelfSigned(t, "tokens")
	c := openConsole(t, true, "", "--auth-token=jwt,sign-method=HS256,priv-key="+key)
	putAll(t, c.clientAt(c.proxy.Addr, "root"), "/key", secretValue)
	c.logIn("root", consolePassword)
	c.view("#/key?key=/key")
	c.shows(t, "pre.value", secretValue)
	// While the login lasts, Back shows the view again.
	c.goAway()
	c.comeBack()
	c.shows(t, "pre.value", secretValue)

	c.etcd.Kill()
	c.proxy.Kill()
	c.shows(t, "pre.value")
	c.proxy.Restart()
	for _, w := range []*consoleSite{c, c.window(strings.Replace(c.link(), "127.0.0.1", "localhost", 1))} {
		w.shows(t, "h1", "Log in")
		w.says("[role=alert]", "etcd does not answer")
		w.shows(t, "nav a")
	}
	c.picture("without-etcd")
	c.etcd.Start()
	c.shows(t, "pre.value", secretValue)
}

func TestConsoleBehindARelayNeedsALink(t *testing.T) {
	c := openConsole(t, false, "")
	putAll(t, rig.Client(t, c.proxy.Addr), "/key", secretValue)
	c.shows(t, "h1", "Ready")
	var visited struct{ Entries []struct{ URL string } }
	c.call(t, "Page.getNavigationHistory", nil, &visited)
	require.NotContains(t, fmt.Sprint(visited), "ticket")

	// As nginx's plain proxy_pass does, this sends the upstream's own Host, and says nothing of the visitor.
	relay := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: "http", Host: c.proxy.Addr})
	}})
	t.Cleanup(relay.Close)
	t.Cleanup(relay.CloseClientConnections)
	// Under another host name, the browser has no cookie yet.
	page := strings.Replace(relay.URL, "127.0.0.1", "localhost", 1) + "/ops/#/key?key=/key"
	outside, second := c.window(page), c.window(page)
	outside.shows(t, "pre", "caddy etcd console")
	outside.hasNoSecret()
	outside.fitsAPhone()
	outside.picture("link")

	link := c.link()
	outside.fill(t, "[name=link]", link)
	outside.enter(t)
	outside.shows(t, "pre.value", secretValue)
	second.shows(t, "pre.value", secretValue)
	outside.picture("by-link")

	second.timeThePrompt()
	outside.activate(t, "header button", "Log out")
	second.promptedSoonAfter(time.Now())
	outside.shows(t, "pre", "caddy etcd console")
	_, ticket, _ := strings.Cut(link, "#")
	outside.eval(t, fmt.Sprintf("location.hash = %q", ticket))
	outside.says("[role=alert]", "That link has been used")
	require.Equal(t, page, outside.eval(t, "location.href"))
	outside.picture("spent-link")
}
