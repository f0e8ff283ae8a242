package access

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var mirrorTokenDeleted = regexp.MustCompile(`deleted a simple token.*"mirror"`)

func TestTheMirrorOutlivesItsToken(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartQuickEtcd(t, append(flags(t, 2), "--log-level=debug")...)
			rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
			link := rig.NewLink(t, etcd.Addr)
			proxy := startProxy(t, link.Addr, credential("mirror")+"member_sync off", "")
			watch := watching(t, clientAs(t, proxy.Addr, "root"), "a")

			// Each use renews a simple token, so the mirror is kept away. A JWT
			// has expired once a younger one has.
			link.Retarget(rig.Addr(t))
			link.Drop()
			direct := rig.Conn(t, etcd.Addr)
			younger := login(t, direct, "root")
			rig.Eventually(t, "tokens to expire", func() bool {
				if kind == "simple" {
					return mirrorTokenDeleted.MatchString(etcd.Log())
				}
				return readVerdict(as(rig.Bounded(t), younger), direct, "a", "") == invalidToken
			})
			rig.Put(t, clientAs(t, etcd.Addr, "root"), "a", "1")
			link.Retarget(etcd.Addr)

			require.Equal(t, []string{"PUT a=1"}, events(t, watch, 1))
			proxy.WaitReady()
			require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
		})
	}
}

func TestAChangedCredentialTakesEffectWithNoReseed(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	addUser(t, admin, "successor", rig.Read(""))
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "")
	root := clientAs(t, etcd.Addr, "root")
	watch := watching(t, clientAs(t, proxy.Addr, "root"), "a")

	rig.Must(t)(root.UserDelete(ctx, "mirror"))
	rig.Eventually(t, "the proxy to report its password", func() bool {
		reason := proxy.Reason()
		return strings.Contains(reason, `etcd refused the password of user "mirror"`)
	})
	rig.Put(t, root, "a", "1")
	options := proxy.Options
	options.Cluster = credential("successor")
	require.NoError(t, proxy.Reconfigure(options))
	proxy.WaitReady()
	rig.Put(t, root, "a", "2")

	require.Equal(t, []string{"PUT a=1", "PUT a=2"}, events(t, watch, 2))
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
}

func TestAWeakCredentialIsToldWhatToGrant(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	admin := etcd.Client()
	addUser(t, admin, "partial", rig.Read("a"))
	addUser(t, admin, "lowest", rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: "\x00", End: "m"})
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, NoWait: true})
	for _, c := range []struct{ cluster, advice string }{
		{"", `set username and password to a user with read on --prefix ""`},
		{"username mirror\npassword wrong", `etcd refused the password of user "mirror"`},
		{credential("lowest"), `user "lowest" may not read the whole keyspace; grant it a role with read on --prefix ""`},
		{credential("partial"), `user "partial" may not read the whole keyspace; grant it a role with read on --prefix ""`},
	} {
		options := proxy.Options
		options.Cluster = c.cluster
		require.NoError(t, proxy.Reconfigure(options))
		rig.Eventually(t, "the status and the log to say: "+c.advice, func() bool {
			code, _ := proxy.GetSite("/readyz")
			require.Equal(t, http.StatusServiceUnavailable, code)
			return strings.Contains(proxy.Reason(), c.advice) && strings.Contains(proxy.Log(), strings.ReplaceAll(c.advice, `"`, `\"`))
		})
	}

	// This is what the advice amounts to in etcdctl.
	rig.Permit(t, clientAs(t, etcd.Addr, "root"), "partial", rig.Read(""))
	proxy.WaitReady()
}

func TestTokensAndPasswordsStayOutOfTheLog(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	addUser(t, admin, "alice", rig.ReadWrite("a"))
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: credential("mirror"), Global: "debug", Site: "log",
	})
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	conn := rig.Conn(t, proxy.Addr)
	secrets := map[string]string{"the mirror's password": password("mirror"), "a caller's password": password("alice")}

	token := login(t, conn, "alice")
	secrets["a gRPC token"] = token
	require.Equal(t, allowed, readVerdict(as(ctx, token), conn, "a", ""))
	require.Equal(t, denied, readVerdict(as(ctx, token), conn, "b", ""))
	require.Equal(t, allowed, watchVerdict(as(ctx, token), conn, "a", ""))
	rig.Put(t, clientAs(t, proxy.Addr, "alice"), "a", "1", clientv3.WithPrevKV())

	code, _ := fetch(t, http.MethodPost, proxy.Addr, "/v3/auth/authenticate", `{"name":"alice","password":"`+password("alice")+`"}`)
	require.Equal(t, http.StatusOK, code)
	for _, header := range []string{"Authorization", "Grpc-Metadata-Token", "Grpc-Metadata-Authorization"} {
		secrets["a token in "+header] = login(t, conn, "alice")
		code, reply := fetch(t, http.MethodPost, proxy.Addr, "/v3/kv/range", `{"key":"YQ=="}`, header, secrets["a token in "+header])
		require.Equal(t, http.StatusOK, code, "%s: %s", header, reply)
	}

	require.NoError(t, conn.Close())
	require.NoError(t, proxy.Stop())
	log := proxy.Log()
	for _, logged := range []string{"/etcdserverpb.KV/Range", "/etcdserverpb.Watch/Watch", "/v3/kv/range"} {
		require.Contains(t, log, logged)
	}
	for what, secret := range secrets {
		require.False(t, strings.Contains(log, secret), "the log holds %s", what)
	}
}
