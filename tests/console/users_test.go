package console

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAUserSeesOnlyWhatEtcdLetsItRead(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/")))
	rig.Permit(t, w.admin, "ann",
		rig.Permission{Kind: clientv3.PermissionType(clientv3.PermReadWrite), Key: "/b/shared"},
		rig.Permission{Kind: clientv3.PermissionType(clientv3.PermWrite), Key: "/drop/", End: "/drop0"})
	rig.AddUser(t, w.admin, rig.NewUser("nobody", password))
	root, ann, through := w.loggedIn("root"), w.loggedIn("ann"), clientAs(t, w.proxy.Addr, "root")
	open := ann.tail("")
	secrets := []string{"/a", "/a0", "/b/secret", "/b/shared/more", "/drop/box"}
	rig.Eventually(t, "the keys to be hot", func() bool {
		for _, key := range append(secrets, "/b/shared") {
			_, err := through.Put(t.Context(), key, "v")
			require.NoError(t, err)
		}
		hot := root.list("/api/hot").Rows
		return len(hot) == len(secrets)+1 && !slices.ContainsFunc(hot, func(r row) bool { return r.Client != "user:root" })
	})

	open.expectKey("/b/shared")
	top := ann.list("/api/keys")
	require.ElementsMatch(t, []string{"/a/", "/b/"}, top.prefixes())
	require.EqualValues(t, 2, top.Keys)
	require.Equal(t, []string{"/b/shared"}, ann.list("/api/keys?prefix=/b/").prefixes())
	require.Equal(t, []row{{Key: "/b/shared"}}, ann.list("/api/hot").Rows)
	ann.expect(http.StatusOK, "/api/key?key=/a/1", "/api/key?key=/b/shared", "/api/history?key=/b/shared")
	for _, key := range append(secrets, "/b/missing") {
		ann.expect(http.StatusForbidden, "/api/key?key="+key, "/api/history?key="+key)
	}
	ann.expect(http.StatusForbidden, "/api/keys?prefix=/drop/", "/api/hot?prefix=/drop/", "/api/tail?prefix=/drop/")
	ann.expect(http.StatusForbidden, "/api/overview", "/api/members", "/api/clients", "/api/watches?key=/a/1", "/api/leases")
	require.Equal(t, http.StatusForbidden, ann.post("/api/disconnect?client=user:root").status)
	w.loggedIn("nobody").expect(http.StatusForbidden, keyed...)

	_, token, _ := strings.Cut(ann.cookie().Value, ".")
	for _, value := range []string{forged(root.cookie(), "root", token), forged(root.cookie(), "root", "made.1"), forged(root.cookie(), "root", ""), "!"} {
		w.visitor().with("Cookie", ann.cookie().Name+"="+value).expect(http.StatusUnauthorized, "/api/overview", "/api/key?key=/a/1")
	}
}

func TestARightThatIsWithdrawnEndsTheLogin(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/"), rig.Read("/b/"), rig.Read("/c/")))
	ann := w.loggedIn("ann")
	open := ann.tail("")
	rig.Must(t)(w.admin.RoleRevokePermission(t.Context(), "ann", "/a/", "/a0"))
	open.expectEnd(http.StatusUnauthorized)
	ann.expect(http.StatusUnauthorized, "/api/session")

	ann = w.loggedIn("ann")
	ann.expect(http.StatusForbidden, "/api/key?key=/a/1")
	// The proxy need not have seen the rights from before.
	w.proxy.Kill()
	rig.Must(t)(w.admin.RoleRevokePermission(t.Context(), "ann", "/b/", "/b0"))
	w.proxy.Restart()
	w.proxy.WaitReady()
	ann.awaitText("/api/session", "This login has ended")

	open = w.loggedIn("ann").tail("")
	rig.Must(t)(w.admin.UserDelete(t.Context(), "ann"))
	open.expectEnd(http.StatusUnauthorized)
}

func TestALogoutEndsTheCookieAndItsTails(t *testing.T) {
	t.Parallel()
	_, key, _ := rig.SelfSigned(t, "tokens")
	w := start(t, true, rig.ProxyOptions{}, "--auth-token=jwt,sign-method=HS256,priv-key="+key)
	root := w.loggedIn("root")
	open, copied := root.tail(""), w.visitor().with("Cookie", root.cookie().String())
	require.Equal(t, http.StatusNoContent, root.post("/api/logout").status)
	copied.expect(http.StatusUnauthorized, gated...)
	open.expectEnd(http.StatusUnauthorized)
	// Within the same second, this is the same token.
	w.loggedIn("root").expect(http.StatusOK, gated...)
}

func TestTheRootRoleIsAskedForSeldomAndCanBeLost(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password))
	_, err := w.admin.UserGrantRole(t.Context(), "ann", "root")
	require.NoError(t, err)
	ann := w.loggedIn("ann")
	ann.expect(http.StatusOK, "/api/overview")
	w.requireNoRaftEntries(w.loggedIn("root"))

	_, err = w.admin.UserRevokeRole(t.Context(), "ann", "root")
	require.NoError(t, err)
	ann.await(http.StatusUnauthorized, "/api/overview")
	w.loggedIn("ann").expect(http.StatusForbidden, "/api/overview")
}

// requireNoRaftEntries polls as an open page does, for longer than the proxy uses an answer.
func (w *world) requireNoRaftEntries(v *visitor) {
	v.expect(http.StatusOK, "/api/session")
	// The proxy's own logins are raft entries too, so this counts the calls.
	entries := func() float64 {
		return w.etcd.Metric(`grpc_server_handled_total{grpc_method="UserGet"}`) + w.etcd.Metric(`grpc_server_handled_total{grpc_method="RoleGet"}`)
	}
	before := entries()
	require.Positive(w.t, before)
	for began := time.Now(); time.Since(began) < 2*time.Second; time.Sleep(100 * time.Millisecond) {
		v.expect(http.StatusOK, "/api/session")
	}
	require.Equal(w.t, before, entries())
}

func TestEveryWithdrawnRoleEndsTheLogin(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/")))
	rig.AddUser(t, w.admin, rig.NewUser("other", password, rig.Read("/b/")))
	rig.AddUser(t, w.admin, rig.NewUser("covered", password, rig.Read("/a/b/")))
	rig.AddUser(t, w.admin, rig.NewUser("empty", password))
	for _, role := range []string{"other", "covered", "empty"} {
		rig.Must(t)(w.admin.UserGrantRole(t.Context(), "ann", role))
		ann := w.loggedIn("ann")
		ann.expect(http.StatusOK, "/api/session")
		if role == "other" {
			w.requireNoRaftEntries(ann)
		}
		rig.Must(t)(w.admin.UserRevokeRole(t.Context(), "ann", role))
		// With the half second between the page's polls, that is the promised 2 s.
		time.Sleep(1500 * time.Millisecond)
		ann.expect(http.StatusUnauthorized, "/api/session")
	}
}

func TestOtherUsersCannotTakeRootsPlaces(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/")))
	ann := w.loggedIn("ann")
	for range 8 {
		ann.tail("")
	}
	ann.expect(http.StatusTooManyRequests, "/api/tail")
	w.loggedIn("root").expect(http.StatusOK, "/api/tail")
}

func TestAJWTServesUntilTheUsersChange(t *testing.T) {
	t.Parallel()
	_, key, _ := rig.SelfSigned(t, "tokens")
	w := start(t, true, rig.ProxyOptions{}, "--auth-token=jwt,sign-method=HS256,priv-key="+key)
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/")))
	ann := w.loggedIn("ann")
	ann.expect(http.StatusOK, "/api/key?key=/a/1")
	ann.expect(http.StatusForbidden, "/api/key?key=/b/1", "/api/overview")
	w.requireNoRaftEntries(ann)
	rig.AddUser(t, w.admin, rig.NewUser("bob", password))
	ann.await(http.StatusUnauthorized, "/api/key?key=/a/1")
	ann.await(http.StatusUnauthorized, "/api/session")
}
