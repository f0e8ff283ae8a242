package console

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// password is that of every user.
const password = "a-secret-word"

// static are open to anybody, gated is a route of each other kind, and keyed is all that show keys.
var (
	static = []string{"/", "/assets/main.js"}
	gated  = []string{"/api/session", "/api/overview", "/api/clients", "/api/key?key=/a/1"}
	keyed  = []string{
		"/api/keys", "/api/hot", "/api/key?key=/a/1", "/api/history?key=/a/1", "/api/tail", "/api/watches", "/api/leases",
	}
)

// A world is an etcd that has the key /a/1, and a proxy with a console beside its etcd_proxy.
type world struct {
	t     *testing.T
	etcd  *rig.Etcd
	proxy *rig.Proxy
	// admin goes straight to etcd, and may do anything.
	admin *clientv3.Client
}

func start(t *testing.T, auth bool, options rig.ProxyOptions, etcdFlags ...string) *world {
	t.Helper()
	w := &world{t: t, etcd: rig.StartEtcd(t, append(etcdFlags, "--bcrypt-cost=4")...)}
	w.admin = w.etcd.Client()
	rig.Put(t, w.admin, "/a/1", "one")
	if auth {
		w.becomeRoot()
	}
	options.Cluster += "\nusername root\npassword " + password
	options.Endpoints, options.Site = []string{w.etcd.Addr}, options.Site+"\netcd_console"
	w.proxy = rig.StartProxy(t, options)
	return w
}

// becomeRoot turns auth on, and logs the admin in.
func (w *world) becomeRoot() {
	rig.EnableAuth(w.t, w.admin, password)
	w.admin = clientAs(w.t, w.etcd.Addr, "root")
}

func clientAs(t *testing.T, addr, user string) *clientv3.Client {
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: user, Password: password})
}

// visitor is on loopback, and has not logged in.
func (w *world) visitor() *visitor { return visit(w.t, "http://"+w.proxy.Addr) }

// entered has come by a link.
func (w *world) entered() *visitor { return w.visitor().enterBy(w.proxy) }

// links runs "caddy etcd console", and returns the ticket of each page.
func links(t *testing.T, proxy *rig.Proxy, flags ...string) map[string]string {
	t.Helper()
	tickets := map[string]string{}
	for line := range strings.Lines(proxy.Run(append([]string{"console"}, flags...)...)) {
		page, ticket, ok := strings.Cut(strings.TrimSpace(line), "#ticket=")
		require.True(t, ok, line)
		require.NotContains(t, tickets, page)
		tickets[page] = ticket
	}
	return tickets
}

// enter does what the page does with a link.
func (v *visitor) enter(ticket string) reply {
	return v.do(http.MethodPost, "/api/enter", fmt.Sprintf(`{"ticket":%q}`, ticket))
}

// enterBy uses a new link for the visitor's own page.
func (v *visitor) enterBy(proxy *rig.Proxy) *visitor {
	v.t.Helper()
	ticket := links(v.t, proxy)[v.base+"/"]
	// A proxy that has a credential takes auth to be on until etcd has answered.
	rig.Eventually(v.t, "the link to work", func() bool { return v.enter(ticket).status == http.StatusNoContent })
	return v
}

func (w *world) loggedIn(user string) *visitor {
	w.t.Helper()
	v := w.visitor()
	require.Equal(w.t, http.StatusNoContent, v.login(user, password).status)
	return v
}

// siteAt is a site block on addr's port.
func siteAt(scheme, addr, directives string) string {
	_, port, _ := strings.Cut(addr, ":")
	return fmt.Sprintf("%s://:%s {\n%s\n}\n", scheme, port, directives)
}

// A visitor keeps cookies, and follows no redirect.
type visitor struct {
	t      *testing.T
	base   string
	client *http.Client
	header http.Header
}

func visit(t *testing.T, base string) *visitor {
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	return &visitor{t, base, &http.Client{
		Jar: jar, Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, http.Header{}}
}

// with returns the same visitor with one more header, which may be Host.
func (v *visitor) with(name, value string) *visitor {
	other := *v
	other.header = v.header.Clone()
	other.header.Set(name, value)
	return &other
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (v *visitor) send(ctx context.Context, method, path, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, v.base+path, strings.NewReader(body))
	require.NoError(v.t, err)
	req.Header = v.header.Clone()
	if host := v.header.Get("Host"); host != "" {
		req.Host = host
	}
	return v.client.Do(req)
}

// do leaves out the body of a tail, which has no end.
func (v *visitor) do(method, path, body string) reply {
	v.t.Helper()
	resp, err := v.send(v.t.Context(), method, path, body)
	require.NoError(v.t, err)
	defer resp.Body.Close()
	var text []byte
	if resp.Header.Get("Content-Type") != "application/x-ndjson" {
		text, err = io.ReadAll(resp.Body)
		require.NoError(v.t, err)
	}
	return reply{resp.StatusCode, resp.Header, string(text)}
}

func (v *visitor) get(path string) reply  { return v.do(http.MethodGet, path, "") }
func (v *visitor) post(path string) reply { return v.do(http.MethodPost, path, "") }

func (v *visitor) login(user, password string) reply {
	return v.do(http.MethodPost, "/api/login", fmt.Sprintf(`{"user":%q,"password":%q}`, user, password))
}

func (v *visitor) expect(status int, paths ...string) {
	v.t.Helper()
	for _, path := range paths {
		got := v.get(path)
		require.Equal(v.t, status, got.status, "%.100s with %v: %.300s", path, v.header, got.body)
	}
}

func (v *visitor) await(status int, path string) {
	v.t.Helper()
	rig.Eventually(v.t, fmt.Sprint(path, " to answer ", status), func() bool { return v.get(path).status == status })
}

// awaitText waits for an answer that holds some text, as the mirror may be a moment behind.
func (v *visitor) awaitText(path, text string) {
	v.t.Helper()
	rig.Eventually(v.t, path+" to hold "+text, func() bool { return strings.Contains(v.get(path).body, text) })
}

// cookie is the one that the visitor would send to the API.
func (v *visitor) cookie() *http.Cookie {
	v.t.Helper()
	api, err := url.Parse(v.base + "/api/session")
	require.NoError(v.t, err)
	cookies := v.client.Jar.Cookies(api)
	require.Len(v.t, cookies, 1)
	return cookies[0]
}

// A row has the fields of all lists' rows that the tests look at.
type row struct {
	Name, Client, Key, Prefix string
	HotKey                    string `json:"hot_key"`
	Revision                  int64
	Deleted                   bool
	Value                     []byte
	Size                      int
}

type list struct {
	Rows       []row
	Truncated  bool
	Keys, Next int64
}

func (v *visitor) list(path string) (l list) {
	v.t.Helper()
	got := v.get(path)
	require.Equal(v.t, http.StatusOK, got.status, "%s: %s", path, got.body)
	require.NoError(v.t, json.Unmarshal([]byte(got.body), &l))
	return l
}

func (l list) prefixes() (prefixes []string) {
	for _, r := range l.Rows {
		prefixes = append(prefixes, r.Prefix)
	}
	return prefixes
}

type tail struct {
	t     *testing.T
	lines *bufio.Scanner
	close context.CancelFunc
}

type tailLine struct {
	Changes         []row
	Skipped, Status int
}

func (v *visitor) tail(prefix string) *tail {
	v.t.Helper()
	ctx, cancel := context.WithCancel(v.t.Context())
	resp, err := v.send(ctx, http.MethodGet, "/api/tail?prefix="+prefix, "")
	require.NoError(v.t, err)
	v.t.Cleanup(func() { _ = resp.Body.Close() })
	require.Equal(v.t, http.StatusOK, resp.StatusCode)
	return &tail{v.t, bufio.NewScanner(resp.Body), cancel}
}

// next skips heartbeats.
func (s *tail) next() (line tailLine) {
	s.t.Helper()
	for line.Changes == nil && line.Skipped == 0 && line.Status == 0 {
		require.True(s.t, s.lines.Scan(), "the tail has ended: %v", s.lines.Err())
		require.NoError(s.t, json.Unmarshal(s.lines.Bytes(), &line))
	}
	return line
}

func (s *tail) expectKey(key string) {
	s.t.Helper()
	line := s.next()
	require.Len(s.t, line.Changes, 1)
	require.Equal(s.t, key, line.Changes[0].Key)
}

func (s *tail) expectEnd(status int) {
	s.t.Helper()
	require.Equal(s.t, tailLine{Status: status}, s.next())
	require.False(s.t, s.lines.Scan())
}
