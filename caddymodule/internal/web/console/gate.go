package console

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// askTimeout bounds a question to etcd, so that the Overview comes although etcd is silent.
	askTimeout = 2 * time.Second
	// answerLife is how long etcd's word on auth, or on a login, is used. The page checks its session
	// every half second, so it learns of a change within the two together.
	answerLife = 750 * time.Millisecond
	// modeInterval is how often etcd is asked about auth while nobody has the console open.
	modeInterval = 30 * time.Second
)

const runStatus = `Run "caddy etcd status" on the proxy's machine to see why.`

var (
	errNoPass = &refusal{status: http.StatusForbidden, Needs: needsLink, Routine: true,
		Message: `etcd's auth is off, and the console shows every key. Run "caddy etcd console" on the proxy's machine, and open the link that it prints.`}
	errLogIn      = &refusal{status: http.StatusUnauthorized, Needs: needsLogin, Routine: true, Message: "Log in as an etcd user."}
	errLogInLater = &refusal{status: http.StatusUnauthorized, Needs: needsLogin, Message: "etcd does not answer, so it cannot check a login now. " + runStatus}
	errNoEtcd     = refuse(http.StatusServiceUnavailable, "etcd does not answer, so it cannot say who may see this. %s", runStatus)
)

// A gate decides who is asking.
//
//	auth                who gets in
//	off                 a pass (link.go), or a user that Caddy has authenticated
//	on                  a login that etcd accepts
//	unknown, last off   the same as with off, without keys
//	unknown, last on    a login that was root's lately, without keys
type gate struct {
	cluster *cluster.Cluster
	// authOn is etcd's last word on auth. Until etcd has answered, it is what the config implies.
	authOn atomic.Bool

	sessions        *sessions
	tickets, passes *secretSet
	// ended has the logins that are over, although etcd may still take their tokens.
	ended *secretSet
}

func newGate(c *cluster.Cluster, expectAuth bool) *gate {
	g := &gate{
		cluster: c,
		tickets: newSecretSet(TicketLife, maxTickets), passes: newSecretSet(passLife, maxPasses), ended: newSecretSet(endedLife, maxEnded),
	}
	g.sessions = newSessions(g.confirmLogin)
	g.authOn.Store(expectAuth)
	return g
}

// run keeps authOn up to date until ctx ends. Otherwise the first visitor might come only
// once etcd is down, and be let in although auth is on.
func (g *gate) run(ctx context.Context) {
	for {
		pause := modeInterval
		if g.askMode(ctx) == upstream.AuthUnknown {
			pause = answerLife
		}
		if !wake.Sleep(ctx, pause) {
			return
		}
	}
}

// wireRange returns r as in a request, where the lowest key also stands for no end.
func wireRange(r keyspace.Range) (key, end []byte) {
	return []byte(cmp.Or(r.Start, keyspace.Lowest)), []byte(cmp.Or(r.End, keyspace.Lowest))
}

// mayRead asks only whether a range may be read. etcd checks permission before the revision, so no key is
// touched. It is linearizable, since a member that is cut off has not heard of a withdrawn right.
func mayRead(r keyspace.Range) *pb.RangeRequest {
	key, end := wireRange(r)
	return &pb.RangeRequest{Key: key, RangeEnd: end, Revision: upstream.ImpossibleRevision, CountOnly: true}
}

// askMode asks etcd afresh.
func (g *gate) askMode(ctx context.Context) upstream.AuthMode {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	mode := g.cluster.Upstream.AskAuth(ctx)
	if mode != upstream.AuthUnknown {
		g.authOn.Store(mode == upstream.AuthOn)
	}
	return mode
}

// mode returns the mode now, and whether a login is needed. While the mode is unknown, that goes by the last that was known.
func (g *gate) mode(ctx context.Context) (now upstream.AuthMode, byLogin bool) {
	now = g.cluster.Upstream.Auth(ctx, answerLife)
	if now != upstream.AuthUnknown {
		g.authOn.Store(now == upstream.AuthOn)
		return now, now == upstream.AuthOn
	}
	return now, g.authOn.Load()
}

func (g *gate) admit(r Request) (visitor, error) {
	now, byLogin := g.mode(r.Context())
	if byLogin {
		return g.admitLogin(r, now)
	}
	if r.CaddyUser == "" && !g.passes.has(r.cookie()) {
		return visitor{}, errNoPass
	}
	return visitor{rights: rootRights, unconfirmed: now == upstream.AuthUnknown}, nil
}

func (g *gate) admitLogin(r Request, now upstream.AuthMode) (visitor, error) {
	who, ok := parseLogin(r.cookie())
	switch {
	case !ok && now == upstream.AuthOn:
		return visitor{}, errLogIn
	case !ok:
		return visitor{}, errLogInLater
	case g.ended.has(who.encode()):
		return visitor{}, errLoggedOut
	}
	v := visitor{user: who.user, credential: upstream.ByToken(who.token)}
	var err error = errNoEtcd
	if now == upstream.AuthOn {
		v.rights, err = g.sessions.rightsOf(r.Context(), who)
	}
	if !errors.Is(err, errNoEtcd) {
		return v, err
	}
	if !g.sessions.wasRoot(who) {
		return visitor{}, errLogInLater
	}
	v.rights, v.unconfirmed = rootRights, true
	return v, nil
}
