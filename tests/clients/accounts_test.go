package clients

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAnAccountCountsWhatItsClientHasAndDoes(t *testing.T) {
	w := startWith(t, "", "alice", "bob")
	alice, conn := w.login(w.Addr, "alice"), rig.Conn(t, w.Addr)
	other := rig.Conn(t, w.Addr)
	for range 3 {
		rig.Must(t)(pb.NewKVClient(conn).Put(alice, &pb.PutRequest{Key: []byte("/alice/k"), Value: make([]byte, 1000)}))
	}
	require.NoError(t, get(alice, other, "/alice/k"))
	rig.Must(t)(pb.NewLeaseClient(conn).LeaseGrant(alice, &pb.LeaseGrantRequest{TTL: 600}))
	openWatches(alice, t, conn, "/alice/a", "/alice/b/")
	require.NoError(t, get(w.login(w.Addr, "bob"), other, "/bob/k"))

	check := func() {
		got := w.ask("/etcd/clients").Clients[0]
		require.InDelta(t, 3100, got.BytesIn, 100)
		require.InDelta(t, 1250, got.BytesOut, 200)
		got.BytesIn, got.BytesOut, got.Refusals = 0, 0, nil
		require.Equal(t, client{Name: "user:alice", Connections: 2, Streams: 1, Watches: 2, Leases: 1, Calls: 6, Writes: 4}, got)
	}
	check()
	if !rig.OnGoServer() {
		w.reload("reads mirror")
		check()
	}

	require.NoError(t, conn.Close())
	rig.Eventually(t, "what the connection held to be gone", func() bool {
		a := w.account("user:alice")
		return a.Connections == 1 && a.Streams == 0 && a.Watches == 0
	})
}

func TestAClientIsNamedByItsUserElseItsCertificateElseItsAddress(t *testing.T) {
	ca, addr := rig.NewAuthority(t), rig.Addr(t)
	server := ca.Issue("proxy")
	site := fmt.Sprintf("https://%s {\ntls %s %s {\nclient_auth {\nmode verify_if_given\ntrust_pool file %s\n}\n}\n"+
		"log\nlog_append who {http.etcd.client}\netcd_proxy {\nidentity mapped {\nusername bob\npassword %s\n}\n}\n}", addr, server.Cert, server.Key, ca.File, password)
	w := start(t, rig.ProxyOptions{Sites: strings.Replace(site, "127.0.0.1:", "etcd.test:", 1)}, nil, "alice", "bob")
	secure := func(pairs ...rig.KeyPair) *grpc.ClientConn {
		config := ca.Trusting(pairs...)
		config.ServerName = "etcd.test"
		return rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(config)))
	}

	require.NoError(t, get(w.login(w.Addr, "alice"), secure(ca.Issue("unused")), "/alice/k"))
	require.NoError(t, get(rig.Bounded(t), secure(ca.Issue("mapped")), "/bob/k"))
	require.Error(t, get(rig.Bounded(t), secure(ca.Issue("known")), "/bob/k"))
	require.Error(t, get(w.from("10.0.0.7"), secure(), "/bob/k"))
	// A simple token does not say whose it is.
	require.NoError(t, get(w.login(w.etcd.Addr, "alice"), secure(ca.Issue("elsewhere")), "/alice/k"))

	for _, name := range []string{"user:alice", "user:bob", "cert:known", "ip:10.0.0.7", "cert:elsewhere"} {
		require.EqualValues(t, 1, w.account(name).Calls, name)
		rig.Eventually(t, name+" to be in the access log", func() bool { return strings.Contains(w.Log(), `"who":"`+name+`"`) })
	}
	require.Zero(t, w.account("cert:unused"))
}

func TestAJSONClientIsNamedByItsLoginToo(t *testing.T) {
	w := start(t, rig.ProxyOptions{Site: "log\nlog_append who {http.etcd.client}"}, nil, "alice")
	_, reply := rig.Fetch(t, http.MethodPost, "http://"+w.Addr+"/v3/auth/authenticate", `{"name":"alice","password":"`+password+`"}`)
	var login struct{ Token string }
	require.NoError(t, json.Unmarshal([]byte(reply), &login))
	status, reply := rig.Fetch(t, http.MethodPost, "http://"+w.Addr+"/v3/kv/put", `{"key":"L2FsaWNlL2s="}`, "Authorization", login.Token)
	require.Equal(t, http.StatusOK, status, reply)
	require.EqualValues(t, 1, w.account("user:alice").Writes)
	rig.Eventually(t, "the access log", func() bool { return strings.Contains(w.Log(), `"who":"user:alice"`) })
}

func jwtFlags(t *testing.T) []string {
	return []string{"--auth-token=jwt,sign-method=ES256,priv-key=" + rig.NewAuthority(t).Issue("signer").Key}
}

func forgedToken(t *testing.T, user string) string {
	token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"username": user, "revision": 1000}).SignedString([]byte("guess"))
	require.NoError(t, err)
	return token
}

// handlers ask etcd about a JWT before the call, or leave that to the call.
var handlers = map[string]string{"asking": "limit {\ncalls 1000\n}", "not asking": ""}

func TestAJWTNamesItsUserOnlyIfEtcdAcceptsIt(t *testing.T) {
	for name, handler := range handlers {
		t.Run(name, func(t *testing.T) {
			w := start(t, rig.ProxyOptions{Handler: handler}, jwtFlags(t), "alice", "bob", "carol")
			conn := rig.Conn(t, w.Addr)
			openWatches(w.login(w.etcd.Addr, "alice"), t, conn, "/alice/1", "/alice/2")
			alice := w.account("user:alice")
			require.Equal(t, []int64{1, 1, 2}, []int64{alice.Calls, alice.Streams, alice.Watches})
			require.Zero(t, w.account("ip:127.0.0.1").Streams)

			carol, forged := w.login(w.etcd.Addr, "carol"), w.withToken(forgedToken(t, "bob"))
			for range 3 {
				require.NoError(t, get(carol, conn, "/carol/k"))
				require.Error(t, get(forged, conn, "/bob/k"))
			}
			require.True(t, openWatches(forged, t, conn).create("/bob/k").Canceled)
			require.Equal(t, map[string]int64{"asking": 3, "not asking": 2}[name], w.account("user:carol").Calls)
			require.Zero(t, w.account("user:bob"))
		})
	}
}

func TestWithAuthOffNoTokenNamesAUser(t *testing.T) {
	for name, handler := range handlers {
		t.Run(name, func(t *testing.T) {
			w := startWith(t, handler)
			conn, forged := rig.Conn(t, w.Addr), w.withToken(forgedToken(t, "bob"))
			require.NoError(t, get(forged, conn, "k"))
			openWatches(forged, t, conn, "k")
			require.Zero(t, w.account("user:bob"))
		})
	}
}

func TestWatchesAreListedByClientAndPrefix(t *testing.T) {
	w := startWith(t, "")
	conn := rig.Conn(t, w.Addr)
	rev := rig.Put(t, rig.Client(t, w.Addr), "x", "")
	openWatches(w.from("10.0.0.1"), t, conn, "/a/1", "/b/")
	last := openWatches(w.from("10.0.0.2"), t, conn, "/", "x")
	rev = max(rev, rig.Put(t, w.direct, "x", ""))
	last.revisions(1)

	one, prefix, all := watch{"ip:10.0.0.1", "/a/1", "", rev}, watch{"ip:10.0.0.1", "/b/", "/b0", rev}, watch{"ip:10.0.0.2", "/", "0", rev}
	rig.Eventually(t, "every shard to have the revision", func() bool { return w.Metric("caddy_etcd_revision") == float64(rev) })
	require.Equal(t, []watch{one, prefix}, w.ask("/etcd/watches?client=ip:10.0.0.1").Watches)
	require.Equal(t, []watch{all, prefix}, w.ask("/etcd/watches?prefix=/b/deep").Watches)
	require.Equal(t, []watch{one}, w.ask("/etcd/watches?prefix=/a&client=ip:10.0.0.1").Watches)
	require.False(t, w.ask("/etcd/watches?limit=4").Truncated)
	cut := w.ask("/etcd/watches?limit=3")
	require.True(t, cut.Truncated)
	require.Len(t, cut.Watches, 3)
	require.Contains(t, w.Run("watches", "--limit", "1"), "The list is cut")
}

func TestLeasesShowWhoHoldsALockAndWhoWaits(t *testing.T) {
	w := startWith(t, "", "alice")
	session := func(user string) *concurrency.Session {
		s, err := concurrency.NewSession(w.user(user))
		require.NoError(t, err)
		return s
	}
	holder, waiter := session("alice"), session("root")
	mutex := concurrency.NewMutex(holder, "/alice/job")
	require.NoError(t, mutex.Lock(rig.Bounded(t)))
	rig.Put(t, holder.Client(), "/alice/presence", "", clientv3.WithLease(holder.Lease()))
	locked := make(chan error, 1)
	ctx := rig.Bounded(t)
	go func() { locked <- concurrency.NewMutex(waiter, "/alice/job").Lock(ctx) }()

	locksOfRoot := func() []lock { return w.ask("/etcd/leases?client=user:root").Leases[0].Locks }
	rig.Eventually(t, "root to queue", func() bool { return len(locksOfRoot()) == 1 })
	require.Equal(t, []lock{{"/alice/job", false}}, locksOfRoot())
	held := w.ask("/etcd/leases?client=user:alice").Leases
	require.Len(t, held, 1)
	require.Equal(t, hex(holder.Lease()), held[0].ID)
	require.InDelta(t, 50, held[0].TTL, 11)
	require.Equal(t, []string{mutex.Key(), "/alice/presence"}, held[0].Keys)
	require.Equal(t, []lock{{"/alice/job", true}}, held[0].Locks)
	require.Regexp(t, `user:alice +\d+s +/alice/job +- `, w.Run("leases"))

	require.NoError(t, holder.Close())
	require.NoError(t, <-locked)
	require.Equal(t, []lock{{"/alice/job", true}}, locksOfRoot())
	require.Len(t, w.ask("/etcd/leases").Leases, 1)
}

func TestKeysShowHeatAndSizes(t *testing.T) {
	w := startWith(t, "")
	rig.Put(t, w.direct, "/small/1", "12")
	c := rig.Client(t, w.Addr)
	for range 3 {
		rig.Put(t, c, "/big/x/1", strings.Repeat("v", 92))
	}
	rig.Put(t, c, "/big/2", "1234")
	rig.Must(t)(c.Get(rig.Bounded(t), "/big/x/1"))

	keys := w.ask("/etcd/keys")
	require.Equal(t, []hotKey{{"/big/x/1", 1, 3, "ip:127.0.0.1"}, {"/big/2", 0, 1, "ip:127.0.0.1"}}, keys.Hot)
	require.Equal(t, []size{{"/big/", 2, 110}, {"/small/", 1, 10}}, keys.Sizes)

	rig.Must(t)(c.Delete(rig.Bounded(t), "/small/1"))
	rig.Put(t, c, "/big/2", strings.Repeat("v", 194))
	require.Equal(t, []size{{"/big/", 2, 300}}, w.ask("/etcd/keys").Sizes)
	require.Equal(t, []size{{"/big/2", 1, 200}, {"/big/x/", 1, 100}}, w.ask("/etcd/keys?prefix=/big/").Sizes)
	require.Len(t, w.ask("/etcd/keys?prefix=/big/x").Hot, 1)
	require.True(t, w.ask("/etcd/keys?prefix=/big/&limit=1").Truncated)
}

func TestNamesAndKeysStayTextInCommands(t *testing.T) {
	const hostile = "\x1b[2J\u009b31m\u202e\t\n<b>"
	w := startWith(t, "audit", hostile)
	c, key := w.user(hostile), "/"+hostile+"/\xff"
	lease, err := c.Grant(rig.Bounded(t), 600)
	require.NoError(t, err)
	rig.Put(t, c, key, "", clientv3.WithLease(lease.ID))
	<-c.Watch(rig.Bounded(t), key, clientv3.WithCreatedNotify())

	for _, command := range [][]string{{"clients"}, {"watches"}, {"leases"}, {"keys"}, {"top"}, {"disconnect", "user:" + hostile}} {
		table, text := w.Run(command...), w.Run(append(command, "--json")...)
		require.Contains(t, table, `\x1b[2J\u009b31m\u202e\t\n<b>`, command)
		require.Contains(t, text, `\u001b[2J\u009b31m\u202e\t\n`, command)
		require.True(t, json.Valid([]byte(text)), command)
		require.False(t, strings.ContainsAny(table+text, "\x1b\u009b\u202e\t"), command)
	}
	require.Equal(t, "/"+hostile+`/\xff`, w.ask("/etcd/keys").Hot[0].Key)
	require.NotContains(t, w.Log(), "\x1b")
}

func TestABadAdminRequestIsRefusedWithItsCause(t *testing.T) {
	w := startWith(t, "")
	for path, cause := range map[string]string{
		"/etcd/clients?limit=0": "from 1 to", "/etcd/keys?limit=many": "from 1 to", "/etcd/leases?limit=100001": "from 1 to",
		"/etcd/watches?clinet=x": "bad parameter", "/etcd/clients?sort=size": "name of a column", "/etcd/keys?prefix=%zz": "malformed",
		"/etcd/clients?cluster=other": "no etcd cluster", "/etcd/disconnect?client=x": "takes POST",
	} {
		status, body := w.Get(path)
		require.GreaterOrEqual(t, status, http.StatusBadRequest, path)
		require.Contains(t, body, cause, path)
	}
	for path, cause := range map[string]string{"/etcd/disconnect": "name a client", "/etcd/disconnect?client=alice": "no client named"} {
		_, body := w.Post(path)
		require.Contains(t, body, cause)
	}
}

func TestAnotherSiteCannotDisconnectThroughTheAdminAPI(t *testing.T) {
	w := startWith(t, "")
	openWatches(rig.Bounded(t), t, rig.Conn(t, w.Addr), "k")
	status, _ := rig.Fetch(t, http.MethodPost, "http://"+w.Admin+"/etcd/disconnect?client="+url.QueryEscape("ip:127.0.0.1"), "",
		"Origin", "https://other.test", "Sec-Fetch-Site", "cross-site", "Sec-Fetch-Mode", "navigate")
	require.Equal(t, http.StatusForbidden, status)
	require.EqualValues(t, 1, w.account("ip:127.0.0.1").Streams)
}

func TestLatenciesAreMeasuredAndNoNameIsALabel(t *testing.T) {
	w := startWith(t, "", "alice")
	c := w.user("alice")
	events := c.Watch(rig.Bounded(t), "/alice/k", clientv3.WithCreatedNotify())
	<-events
	for range 5 {
		rig.Put(t, c, "/alice/k", "")
		<-events
	}
	rig.Must(t)(c.Delete(rig.Bounded(t), "/alice/nothing"))

	rig.Eventually(t, "five timed writes", func() bool { return w.Metric("caddy_etcd_write_to_event_seconds_count") == 5 })
	require.EqualValues(t, 5, w.Metric(`caddy_etcd_rpc_duration_seconds_count{method="KV/Put"}`))
	require.Positive(t, w.Metric("caddy_etcd_write_to_event_seconds_sum"))
	require.EqualValues(t, 5, w.Metric("caddy_etcd_watch_events_total"))
	_, metrics := w.Get("/metrics")
	require.NotContains(t, metrics, "alice")
}

func TestVersionNamesAllThree(t *testing.T) {
	w := startWith(t, "")
	var v struct {
		Plugin, Caddy, Etcd string
		Clusters            map[string]string
	}
	require.NoError(t, json.Unmarshal([]byte(w.Run("version", "--json")), &v))
	status, err := w.direct.Status(rig.Bounded(t), w.etcd.Addr)
	require.NoError(t, err)
	require.Equal(t, status.Version, v.Clusters["default"])
	require.Regexp(t, `^(v\d|\(devel\)).* v2\.\S+ 3\.`, v.Plugin+" "+v.Caddy+" "+v.Etcd)
	require.Contains(t, w.Run("version"), v.Caddy)
}
