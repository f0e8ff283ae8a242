package console

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// askTimeout bounds a question to etcd, so that the Overview comes although etcd is silent.
	askTimeout = 2 * time.Second
	// modeLife is how long an answer about auth is used.
	modeLife = time.Second
	// modeInterval is how often that is asked while nobody has the console open.
	modeInterval = 30 * time.Second
)

var (
	errNotVouched = refuse(http.StatusForbidden, "etcd_console shows every key, and etcd's auth is off, so it has to know who you are. "+
		"Open it at localhost on Caddy's own machine, or through an SSH tunnel; or put basic_auth or client certificates in front of it; "+
		"or, after forward_auth, set the variable http.auth.user.id; or turn on etcd's auth.")
	errLogIn     = refuse(http.StatusUnauthorized, "Log in as an etcd user.")
	errNoEtcd    = refuse(http.StatusServiceUnavailable, "etcd does not answer, so it cannot say who may see this. Run \"caddy etcd status\" on the proxy's machine to see why.")
	relayHeaders = []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip"}
)

// An authMode is whether etcd has auth on.
type authMode int32

const (
	authUnknown authMode = iota
	authOff
	authOn
)

// A gate decides who is asking.
//
//	auth      who gets in
//	off       a request that is vouched for
//	on        a login that etcd accepts
//	unknown   without keys: a login that was root lately and, unless auth was last on, a request that is vouched for
type gate struct {
	cluster  *cluster.Cluster
	sessions *sessions
	mode     recent[authMode]
	// lastKnown is the last authMode other than authUnknown, if there has been one.
	lastKnown atomic.Int32
}

func newGate(c *cluster.Cluster) *gate {
	g := &gate{cluster: c}
	g.sessions = newSessions(g.askRights)
	return g
}

// run keeps lastKnown up to date until ctx ends. Otherwise the first visitor might come only
// once etcd is down, and be let in although auth is on.
func (g *gate) run(ctx context.Context) {
	for {
		pause := modeInterval
		if g.askMode(ctx) == authUnknown {
			pause = modeLife
		}
		if !wake.Sleep(ctx, pause) {
			return
		}
	}
}

// askMode takes auth to be off only if etcd has let a caller without a credential read everything.
func (g *gate) askMode(ctx context.Context) authMode {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	key, end := keyspace.Prefix("")
	mode := authOff
	if err := g.cluster.Auth.Try(ctx, upstream.Credential{}, key, end); upstream.Denied(err) {
		mode = authOn
	} else if err != nil {
		return authUnknown
	}
	g.lastKnown.Store(int32(mode))
	return mode
}

// modes returns the mode now, and the last that was known. That is the same unless it is unknown now.
func (g *gate) modes(ctx context.Context) (now, last authMode) {
	now, _ = g.mode.get(ctx, modeLife, g.askMode) // An error leaves it unknown.
	if now != authUnknown {
		return now, now
	}
	return now, authMode(g.lastKnown.Load())
}

// admitToPage is for what holds nothing of the cluster, and is needed in order to log in.
func (g *gate) admitToPage(r Request) error {
	if r.vouchedFor() {
		return nil
	}
	switch _, last := g.modes(r.Context()); last {
	case authOn:
		return nil
	case authOff:
		return errNotVouched
	}
	return errNoEtcd
}

func (g *gate) admit(r Request) (visitor, error) {
	now, last := g.modes(r.Context())
	if last != authOn {
		switch {
		case r.vouchedFor():
			return visitor{rights: rootRights, unconfirmed: now == authUnknown}, nil
		case last == authOff:
			return visitor{}, errNotVouched
		}
		return visitor{}, errNoEtcd
	}

	who, ok := loginOf(r)
	if !ok && now == authOn {
		return visitor{}, errLogIn
	}
	v := visitor{user: who.user, credential: upstream.ByToken(who.token)}
	var err error = errNoEtcd
	if now == authOn {
		v.rights, err = g.sessions.rightsOf(r.Context(), who)
	}
	if errors.Is(err, errNoEtcd) && g.sessions.wasRoot(who) {
		v.rights, v.unconfirmed, err = rootRights, true, nil
	}
	return v, err
}

// vouchedFor reports whether a request may see everything while etcd's auth is off.
func (r Request) vouchedFor() bool { return r.caddyIdentity() != "" || r.local() }

// caddyIdentity says as whom Caddy has authenticated the request, or is empty.
func (r Request) caddyIdentity() string {
	if r.CaddyUser == "" && r.TLS != nil && len(r.TLS.VerifiedChains) > 0 {
		return "cert:" + r.TLS.VerifiedChains[0][0].Subject.CommonName
	}
	return r.CaddyUser
}

// local reports whether a request is from this machine. The peer alone does not show that: it may be
// another proxy, or a browser on a page whose name has been pointed at 127.0.0.1.
func (r Request) local() bool {
	peer, err := netip.ParseAddrPort(r.RemoteAddr)
	if err != nil || !peer.Addr().IsLoopback() || slices.ContainsFunc(relayHeaders, func(name string) bool { return r.Header[name] != nil }) {
		return false
	}
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = strings.Trim(r.Host, "[]")
	}
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.IsLoopback() || strings.EqualFold(host, "localhost")
}
