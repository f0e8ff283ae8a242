// Package console is a web page for whoever is on call, and the JSON routes under it.
//
// The page is static, and is in assets. A request passes these steps, in order:
//
//   - RouteOf says whether its path is the console's.
//   - The gate (gate.go) decides who is asking. That turns on whether etcd has auth on. If so,
//     a cookie holds an etcd token (login.go), and etcd says what that is good for (sessions.go).
//     If not, the cookie holds a pass, for which the visitor has traded a link (link.go).
//   - The route's access says whether that visitor may call it.
//   - Before anything of a key is shown, etcd confirms that the visitor may read it (visitor.go).
package console

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/browser"
	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
)

const (
	// maxReads bounds the requests that scan or read something, and readTimeout each of them.
	maxReads    = 8
	readTimeout = 30 * time.Second

	securityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

// A Console is what all handlers of one cluster share. It outlives a reload, so that its limits
// hold, and so that a reload while etcd is down locks nobody out and lets nobody in.
type Console struct {
	name    string
	cluster *cluster.Cluster

	gate         *gate
	logins       *loginLimits
	reads, tails places
	inspection   recent.Answer[cluster.Status]
	noSnapshots  *snapshot.Pool
}

// New returns the console of the cluster of that name. It does nothing until Run or a request.
// ExpectAuth says whether to take etcd's auth to be on until etcd has answered.
func New(name string, c *cluster.Cluster, expectAuth bool) *Console {
	return &Console{
		name: name, cluster: c, gate: newGate(c, expectAuth), logins: newLoginLimits(),
		reads: newPlaces(maxReads), tails: newPlaces(maxTails), noSnapshots: refusingPool(),
	}
}

// Run follows whether etcd has auth on, until ctx ends.
func (c *Console) Run(ctx context.Context) { c.gate.run(ctx) }

// A Request is one for a Route, with what Caddy knows of it.
type Request struct {
	*http.Request
	Route Route
	// OriginalPath is the path as the browser sent it, before any prefix was stripped.
	OriginalPath string
	// CaddyUser is as whom Caddy has authenticated it, if it has.
	CaddyUser string
	ClientIP  string
	Log       *zap.Logger
}

// Serve answers every request, its errors too.
func (c *Console) Serve(w http.ResponseWriter, r Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", securityPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
	if r.Route.file != nil {
		serveFile(w, r)
	} else if err := c.serveAPI(w, r); err != nil {
		writeError(w, err)
	}
}

func (c *Console) serveAPI(w http.ResponseWriter, r Request) error {
	api := r.Route.api
	if r.Method != api.method {
		w.Header().Set("Allow", api.method)
		return refuse(http.StatusMethodNotAllowed, "This route takes %s.", api.method)
	}
	// Another site could not read the answer to a GET, but could keep the console busy with it.
	if browser.CrossOrigin(r.Request) {
		return refuse(http.StatusForbidden, "Only the console's own page may call this. If it is behind a relay, have that pass on the Host header.")
	}
	call := call{Request: r, w: w}
	var err error
	if api.access != anybody {
		call.visitor, err = c.gate.admit(r)
	}
	switch {
	case err != nil:
		return err
	case api.access == rootOnly && !call.visitor.root:
		return refuse(http.StatusForbidden, "This is for etcd's root role, which %q does not have. Open Keys, or log in as another user.", call.visitor.user)
	}
	return api.serve(c, call)
}

// A call is a Request for the API that has been admitted.
type call struct {
	Request
	w http.ResponseWriter
	// visitor is zero on a route for anybody.
	visitor visitor
}

// places bound the requests of one kind. Root has places of its own, so that no other user can keep
// the person on call out.
type places struct{ root, others *semaphore.Weighted }

func newPlaces(each int64) places {
	return places{semaphore.NewWeighted(each), semaphore.NewWeighted(each)}
}

// take does not wait.
func (p places) take(v visitor) (release func(), ok bool) {
	from := p.others
	if v.root {
		from = p.root
	}
	return func() { from.Release(1) }, from.TryAcquire(1)
}

// reading makes a handler of a function that has work to do. It counts against maxReads until its
// answer is written, as that is in memory until then.
func reading[T any](read func(*Console, context.Context, call) (T, error)) func(*Console, call) error {
	return func(c *Console, call call) error {
		release, ok := c.reads.take(call.visitor)
		if !ok {
			return busy(fmt.Sprintf("The console is working on %d other requests.", maxReads))
		}
		defer release()
		ctx, cancel := context.WithTimeout(call.Context(), readTimeout)
		defer cancel()
		answer, err := read(c, ctx, call)
		if err != nil {
			return err
		}
		defer rpc.Interrupt(ctx, call.w, call.Request.Request)()
		return writeJSON(call.w, answer)
	}
}
