package authz

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// Whoever may read a range may read every part of it. So from a caller's third range on, the Authorizer
// asks about the prefix that the new range shares with an earlier one. A yes costs no more than the
// range itself would have, and serves the next ones too. Each no doubles the ranges until the next try.
//
// A user whose roles name single keys has no such prefix. After two tries the Authorizer reads those
// roles, as the user, and from then on asks about the keys that they name in batches. The roles are
// only a hint of what to ask. clientv3 sends one create at a time, so its keys could not be batched
// as they come.

const (
	// searchAfter ranges are asked about singly before a search, and twice as many after each that
	// was fruitless, up to maxFruitless times.
	searchAfter  = 2
	maxFruitless = 7
	// rolesAfter is after how many fruitless searches the roles are read.
	rolesAfter = 2
	// neighbours bounds the earlier ranges and prefixes that a new one is compared with.
	neighbours = 16
	// maxRoles bounds the roles that are read, as each is a raft entry.
	maxRoles  = 8
	batchSize = 32
)

func (r *reader) searchIsDue() bool { return r.unknown >= searchAfter<<r.fruitless }

// search ends the search that plan has begun for a range, whose keys all start with shared.
func (a *Authorizer) search(ctx context.Context, who upstream.Credential, r *reader, shared []byte) {
	var prefix *grant
	var readRoles, allowed bool
	var keys []span
	a.locked(func() { prefix, readRoles = prefixGrant(r.nearest(string(shared))), r.fruitless == rolesAfter-1 })
	defer a.locked(func() {
		if allowed {
			a.memory.charge(r.addPrefix(prefix))
			r.unknown, r.fruitless = searchAfter, 0
		} else {
			r.unknown, r.fruitless = 0, min(r.fruitless+1, maxFruitless)
		}
		for batch := range slices.Chunk(keys, batchSize) {
			g := &grant{batch: batch}
			for _, key := range batch {
				a.memory.charge(r.addExact(key, g))
			}
		}
		close(r.searching)
		r.searching = nil
	})
	prefix.expires = time.Now().Add(lifetime)
	err := a.ask(ctx, who, prefix.span)
	allowed = err == nil
	if readRoles && upstream.Denied(err) {
		keys = a.keysInRoles(ctx, who)
	}
}

// nearest returns the longest start that key shares with some of the reader's ranges.
func (r *reader) nearest(key string) (longest string) {
	compare := func(other string) {
		n := 0
		for n < min(len(key), len(other)) && key[n] == other[n] {
			n++
		}
		longest = key[:max(n, len(longest))]
	}
	compared := 0
	for prefix := range r.prefixes {
		if compared++; compared > neighbours {
			break
		}
		compare(prefix)
	}
	for s := range r.exact {
		if compared++; compared > 2*neighbours {
			break
		}
		compare(s.key)
	}
	return longest
}

// keysInRoles returns the single keys that who's roles let it read, as far as etcd tells.
func (a *Authorizer) keysInRoles(ctx context.Context, who upstream.Credential) (keys []span) {
	name := a.nameOf(who)
	if name == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(who.On(ctx), askTimeout)
	defer cancel()
	auth := pb.NewAuthClient(a.up.Callers())
	user, _ := auth.UserGet(ctx, &pb.AuthUserGetRequest{Name: name})
	for _, roleName := range user.GetRoles()[:min(len(user.GetRoles()), maxRoles)] {
		role, _ := auth.RoleGet(ctx, &pb.AuthRoleGetRequest{Role: roleName})
		for _, p := range role.GetPerm() {
			if p.PermType != authpb.Permission_WRITE && len(p.RangeEnd) == 0 && len(keys) < maxExact/2 {
				keys = append(keys, span{key: string(p.Key)})
			}
		}
	}
	return keys
}

// nameOf returns the user that who is or claims to be, or "".
func (a *Authorizer) nameOf(who upstream.Credential) string {
	loggedIn, _ := a.logins.Find(who.Token())
	return cmp.Or(who.User(), strings.TrimPrefix(string(loggedIn), account.User), who.Claims(), claimsOf(who.Token()).Username)
}
