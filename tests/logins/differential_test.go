package logins

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var seed = flag.Uint64("seed", 1, "the seed of the random changes")

// A world is three members and some proxies. Changes go to the leader, so no proxy sees them pass.
type world struct {
	t          *testing.T
	ctx        context.Context
	follower   *rig.Etcd
	leaderAddr string
	admin      *clientv3.Client
	leader     *grpc.ClientConn
	proxies    map[string]*grpc.ClientConn
	// catchUpEntries is how far a member may be behind before it is sent a snapshot.
	catchUpEntries int

	passwords int
}

// A user is what the test has last told etcd of one.
type user struct {
	name, password string
	hasRole        bool
}

// A change is made to etcd when every proxy has a token of the user. If it leaves the user or auth
// missing, it has an undo.
type change struct {
	name     string
	do, undo func(*world, *user)
}

var changes = []change{
	{name: "a new password", do: (*world).changePassword},
	{name: "deleted", do: (*world).remove, undo: (*world).add},
	{name: "added again with another password", do: (*world).replace},
	{name: "added again without a password", do: (*world).dropPassword, undo: (*world).replace},
	{name: "a role granted or revoked", do: (*world).toggleRole},
	{name: "auth off and on", do: func(w *world, u *user) { w.disable(u); w.enable(u) }},
	{name: "a new password while auth is off", do: func(w *world, u *user) { w.disable(u); w.changePassword(u); w.enable(u) }},
}

var authOff = change{name: "auth off", do: (*world).disable, undo: (*world).enable}

func TestLoginsAreJudgedAsByEtcd(t *testing.T) {
	t.Parallel()
	forEachKindOfToken(t, func(t *testing.T, tokenFlag string) {
		w, random := newWorld(t, tokenFlag), rand.New(rand.NewPCG(*seed, 0))
		lower := w.addProxy("the proxy as root", w.follower.Addr, asRoot, "reads mirror")
		w.addProxy("the upper tier", lower, asRoot, "")
		w.addProxy("the proxy as a reader", w.follower.Addr, "username reader\npassword reader", "")
		w.keepBusy("the proxy as a reader")
		users := make([]*user, len(changes))
		for i := range users {
			users[i] = &user{name: fmt.Sprint("user", i)}
			w.add(users[i])
		}
		single := slices.Repeat(append(slices.Clone(changes), authOff), 3)
		// A leader that has sent a snapshot keeps its log for 30 s, so one pause has every change.
		pauseAt := random.IntN(len(single))
		for step, i := range random.Perm(len(single)) {
			random.Shuffle(len(users), func(i, j int) { users[i], users[j] = users[j], users[i] })
			t.Logf("seed %d, step %d, %s: %s", *seed, step, users[0].name, single[i].name)
			w.try(single[i:i+1], users[:1], w.byLog)
			if step == pauseAt {
				t.Log("every change, while the follower is paused")
				w.try(changes, users, w.bySnapshot)
			}
		}
	})
}

// The member in use ends a token with its password, but another has missed that. The proxy then
// comes to the other with no pause, as a balancer or a lower tier moves it.
func TestAMoveToAMemberThatKeptATokenIsNoticed(t *testing.T) {
	t.Parallel()
	for name, tiers := range map[string]bool{"behind a balancer": false, "in an upper tier": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, "--auth-token=simple")
			link := rig.NewLink(t, w.leaderAddr)
			upstream := link.Addr
			if tiers {
				upstream = startProxy(t, link.Addr).Addr
			}
			w.addProxy("the proxy", upstream, asRoot, "")
			u := &user{name: "bob"}
			w.add(u)
			w.keepBusy("the proxy")
			w.keepTokens(u)
			old := u.password
			w.bySnapshot(nil, func() { w.changePassword(u) })

			link.Retarget(w.follower.Addr)
			link.Drop()
			w.compare("alice", alicePassword)
			w.compare(u.name, old)
		})
	}
}

// try makes each change to the user of the same index, and compares logins with the old password and the new.
func (w *world) try(changes []change, users []*user, deliver func(old []user, change func())) {
	var old []user
	for _, u := range users {
		w.keepTokens(u)
		old = append(old, *u)
	}
	deliver(old, func() {
		for i, u := range users {
			changes[i].do(w, u)
		}
	})
	for _, u := range old {
		w.compare(u.name, u.password)
	}
	for i, u := range users {
		w.compare(u.name, u.password)
		if undo := changes[i].undo; undo != nil {
			undo(w, u)
			w.compare(u.name, old[i].password)
		}
	}
}

func newWorld(t *testing.T, tokenFlag string) *world {
	w := &world{t: t, ctx: rig.Bounded(t), proxies: map[string]*grpc.ClientConn{}, catchUpEntries: 5000}
	flags := []string{tokenFlag, "--bcrypt-cost=4", "--election-timeout=5000", "--snapshot-count=50"}
	usage, _ := exec.CommandContext(w.ctx, rig.Binary(t, "etcd"), "--help").CombinedOutput() // Without it, the default holds.
	if name := regexp.MustCompile(`--(experimental-)?snapshot-catchup-entries`).Find(usage); name != nil {
		w.catchUpEntries = 50
		flags = append(flags, fmt.Sprintf("%s=%d", name, w.catchUpEntries))
	}
	cluster := rig.Cluster(t, 3, rig.EtcdOptions{Flags: flags})
	leader := cluster.Leader()
	rig.EnableAuth(t, leader.Client(), rootPassword, rig.NewUser("reader", "reader", rig.Read("")), rig.NewUser("alice", alicePassword, rig.Read("alice/")))
	w.follower, w.leaderAddr = cluster.Follower(), leader.Addr
	w.leader, w.admin = rig.Conn(t, leader.Addr), rig.ClientAs(t, leader.Addr, "root", rootPassword)
	return w
}

// addProxy starts a proxy that uses one address, and returns its own.
func (w *world) addProxy(name, upstream, credential, handler string) string {
	proxy := rig.StartProxy(w.t, rig.ProxyOptions{Endpoints: []string{upstream}, Cluster: credential + "\nmember_sync off", Handler: handler})
	w.proxies[name] = rig.Conn(w.t, proxy.Addr)
	return proxy.Addr
}

// keepBusy has alice log in at a proxy all the time, so that it sees no gap in which to doubt its member.
func (w *world) keepBusy(proxy string) {
	conn := w.proxies[proxy]
	ctx, stop := context.WithCancel(w.ctx)
	var fleet sync.WaitGroup
	w.t.Cleanup(func() { stop(); fleet.Wait() })
	fleet.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			_, _ = logIn(ctx, conn, "alice", alicePassword) // Auth may be off.
		}
	})
}

func (w *world) renew(u *user) string {
	w.passwords++
	u.password = fmt.Sprint("password ", w.passwords)
	return u.password
}

func (w *world) add(u *user) {
	u.hasRole = false
	rig.Must(w.t)(w.admin.UserAdd(w.ctx, u.name, w.renew(u)))
}

func (w *world) changePassword(u *user) {
	rig.Must(w.t)(w.admin.UserChangePassword(w.ctx, u.name, w.renew(u)))
}

func (w *world) dropPassword(u *user) {
	w.remove(u)
	rig.Must(w.t)(w.admin.UserAddWithOptions(w.ctx, u.name, "", &clientv3.UserAddOptions{NoPassword: true}))
}

// toggleRole moves a user between the proxy's two ways to check a token: with the right to read
// every key, and without.
func (w *world) toggleRole(u *user) {
	u.hasRole = !u.hasRole
	if u.hasRole {
		rig.Must(w.t)(w.admin.UserGrantRole(w.ctx, u.name, "reader"))
	} else {
		rig.Must(w.t)(w.admin.UserRevokeRole(w.ctx, u.name, "reader"))
	}
}

func (w *world) remove(u *user)  { rig.Must(w.t)(w.admin.UserDelete(w.ctx, u.name)) }
func (w *world) replace(u *user) { w.remove(u); w.add(u) }
func (w *world) disable(*user)   { rig.Must(w.t)(w.admin.AuthDisable(w.ctx)) }
func (w *world) enable(*user)    { rig.Must(w.t)(w.admin.AuthEnable(w.ctx)) }

// keepTokens returns once each proxy has given one token of the user twice. A change would
// otherwise find nothing to make stale.
func (w *world) keepTokens(u *user) {
	for name, conn := range w.proxies {
		var last string
		rig.Eventually(w.t, name+" to reuse a token", func() bool {
			previous := last
			last, _ = logIn(w.ctx, conn, u.name, u.password) // An error leaves it empty.
			return last != "" && last == previous
		})
	}
}

func (w *world) byLog(_ []user, change func()) { change() }

// bySnapshot makes a change that the follower learns only from a snapshot. Logins with the old
// passwords wait at each proxy while it catches up.
func (w *world) bySnapshot(old []user, change func()) {
	// The leader sends so many messages to a silent member, which reads them when it wakes.
	const messagesInFlight = 512
	w.follower.Freeze()
	w.fill(messagesInFlight+50, 1)
	change()
	w.fill(w.catchUpEntries+250, 50)

	var waiting errgroup.Group
	for _, u := range old {
		_, want := logIn(w.ctx, w.leader, u.name, u.password)
		for proxy, conn := range w.proxies {
			waiting.Go(func() error {
				if _, err := logIn(w.ctx, conn, u.name, u.password); err == nil && want != nil {
					return fmt.Errorf("%s accepted a login of %s, to which etcd says: %w", proxy, u.name, want)
				}
				return nil
			})
		}
	}
	w.follower.Thaw()
	require.NoError(w.t, waiting.Wait())
	rig.Eventually(w.t, "the follower to apply a snapshot", func() bool { return strings.Contains(w.follower.Log(), `"applied snapshot"`) })
}

// fill adds entries to etcd's log. Requests for the list of alarms are such, and need no token.
func (w *world) fill(entries, atOnce int) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for range entries {
		group.Go(func() error {
			_, err := w.admin.AlarmList(w.ctx)
			return err
		})
	}
	require.NoError(w.t, group.Wait())
}

// compare requires of each proxy etcd's verdict on a login, and a token that is worth as much as etcd's.
func (w *world) compare(name, password string) {
	w.t.Helper()
	token, want := logIn(w.ctx, w.leader, name, password)
	for proxy, conn := range w.proxies {
		var given string
		got := w.settled(func() (err error) {
			given, err = logIn(w.ctx, conn, name, password)
			return err
		})
		require.Equal(w.t, status.Convert(want).String(), got, "%s, for %s with %q", proxy, name, password)
		if want == nil {
			got = w.settled(func() error { return read(w.ctx, conn, given, "key") })
			require.Equal(w.t, status.Convert(read(w.ctx, w.leader, token, "key")).String(), got, "a read with the token from %s", proxy)
		}
	}
}

// settled returns the status of a call, which it repeats while the proxy has yet to find its member again.
func (w *world) settled(call func() error) string {
	var err error
	rig.Eventually(w.t, "the proxy to reach etcd", func() bool {
		err = call()
		return status.Code(err) != codes.Unavailable
	})
	return status.Convert(err).String()
}

// etcd takes a JWT from a later revision of its users than its own, so that alone proves nothing
// about a cluster that was restored from a backup, or about a standby.
func TestAJWTOfAnotherHistoryIsNotGivenAgain(t *testing.T) {
	t.Parallel()
	ctx, tokenFlag := rig.Bounded(t), jwtFlag(t)
	etcd, older := startEtcd(t, tokenFlag), startEtcd(t, tokenFlag)
	rig.Must(t)(rig.ClientAs(t, etcd.Addr, "root", rootPassword).UserChangePassword(ctx, "alice", "newer"))
	link := rig.NewLink(t, etcd.Addr)
	conn := rig.Conn(t, startProxy(t, link.Addr).Addr)
	rig.Login(t, conn, "alice", "newer")

	etcd.Kill()
	link.Retarget(older.Addr)
	link.Drop()
	rig.Eventually(t, "the proxy to use the other cluster", func() bool {
		_, err := logIn(ctx, conn, "alice", alicePassword)
		return err == nil
	})
	_, want := logIn(ctx, rig.Conn(t, older.Addr), "alice", "newer")
	require.Error(t, want)
	_, got := logIn(ctx, conn, "alice", "newer")
	require.Equal(t, status.Convert(want).String(), status.Convert(got).String())
}
