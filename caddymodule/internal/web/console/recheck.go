package console

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An open page must learn within 2 s that its login has ended. Each question about a user or a role is
// a raft entry, so the console finds that out by reads, which are not. etcd refuses every read of a JWT
// once any user or role has changed. A simple token outlasts such a change, but a read of each of its
// user's ranges shows one that is lost. Roles are listed again when a read is refused, and after rolesLife.
const (
	// rolesLife bounds the time to notice a change that takes no key from the user.
	rolesLife = time.Minute
	// maxRechecks bounds the reads for one login. Beyond that, listing its roles costs etcd less.
	maxRechecks = 32
)

// lossShowsInReads reports whether each role, given by the ranges that it may read, has a range that
// no other role touches. Otherwise one could be withdrawn with no read refused.
func lossShowsInReads(roles [][]keyspace.Range) bool {
	if len(slices.Concat(roles...)) > maxRechecks {
		return false
	}
	for i, own := range roles {
		others := slices.Concat(slices.Concat(roles[:i], roles[i+1:])...)
		exclusive := func(r keyspace.Range) bool {
			return !slices.ContainsFunc(others, func(other keyspace.Range) bool {
				_, overlap := r.Intersect(other)
				return overlap
			})
		}
		if !slices.ContainsFunc(own, exclusive) {
			return false
		}
	}
	return true
}

// recheck reports whether reads show that a login still has the rights that were last listed for it.
func (g *gate) recheck(ctx context.Context, who login, last rights) (holds bool, _ error) {
	credential := upstream.ByToken(who.token)
	if time.Since(last.listed) > rolesLife || !last.lossShows && !credential.HasJWT() {
		return false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var asking errgroup.Group
	if credential.HasJWT() || len(last.reads) == 0 {
		asking.Go(contain.Func(func() error { return g.tryToken(ctx, credential) }))
	} else {
		for _, r := range last.reads {
			asking.Go(contain.Func(func() error { return g.cluster.Auth.Ask(ctx, credential, mayRead(r)) }))
		}
	}
	err := asking.Wait()
	if err != nil && !upstream.Denied(err) {
		return false, errNoEtcd
	}
	return err == nil, nil
}

// tryToken returns nil if etcd takes a token, whatever its user may read.
func (g *gate) tryToken(ctx context.Context, credential upstream.Credential) error {
	err := g.cluster.Auth.Ask(ctx, credential, mayRead(keyspace.Range{}))
	if upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		return nil
	}
	return err
}
