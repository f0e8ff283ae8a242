package console

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	rootRole = "root"
	// Each role of a user's costs etcd a proposal, and each range in a view a read.
	maxRoles  = 64
	maxRanges = 256
)

var errLoggedOut = &refusal{status: http.StatusUnauthorized, Needs: needsLogin,
	Message: "This login has ended, as one does when it expires or when the user's password or roles change. Log in again."}

// rights are what etcd has said of a user's roles. They only say where to look: see readable.
type rights struct {
	root  bool
	roles []string
	// reads may overlap.
	reads []keyspace.Range
	// listed is when etcd said so, and lossShows whether reads would show that a role is withdrawn.
	listed    time.Time
	lossShows bool
}

var rootRights = rights{root: true, reads: []keyspace.Range{{}}}

// fingerprint differs between rights that differ. etcd keeps roles and permissions in a stable order.
func (r rights) fingerprint() string {
	return fmt.Sprintf("%.8x", digestOf(fmt.Sprintf("%q %q", r.roles, r.reads)))
}

// A visitor has passed the gate.
type visitor struct {
	rights
	// user and credential are zero while auth is off.
	user       string
	credential upstream.Credential
	// unconfirmed says that etcd could not be asked about the visitor, who is then shown no key.
	unconfirmed bool
}

// confirmLogin returns the rights of a login, and ends it if they are not those that it began with.
// Last is what it returned before, if anything.
func (g *gate) confirmLogin(ctx context.Context, who login, last rights) (rights, error) {
	holds, err := g.recheck(ctx, who, last)
	if holds || err != nil {
		return last, err
	}
	found, err := g.askRights(ctx, who)
	if err == nil && found.fingerprint() != who.rights {
		g.ended.add(who.encode())
		return rights{}, errLoggedOut
	}
	return found, err
}

// askRights asks as the user. The name is from a cookie and may be false, but etcd tells of
// another user only to root. It fails with a refusal.
func (g *gate) askRights(ctx context.Context, who login) (rights, error) {
	credential := upstream.ByToken(who.token)
	ctx, cancel := context.WithTimeout(credential.On(ctx), askTimeout)
	defer cancel()
	// A read tests the token without raft, and also fails for a JWT from before a change of users.
	if err := g.tryToken(ctx, credential); err != nil {
		return rights{}, loginFault(err)
	}
	auth := pb.NewAuthClient(g.cluster.Upstream.Callers())
	user, err := auth.UserGet(ctx, &pb.AuthUserGetRequest{Name: who.user})
	if err != nil {
		return rights{}, loginFault(err)
	}
	found := rootRights
	found.lossShows = len(user.Roles) == 1
	if !slices.Contains(user.Roles, rootRole) {
		found, err = askRoles(ctx, auth, user.Roles)
		if err != nil {
			return rights{}, err
		}
	}
	found.roles, found.listed = user.Roles, time.Now()
	// If auth has just been turned off, etcd has given those answers without a look at the token.
	if g.askMode(ctx) != upstream.AuthOn {
		return rights{}, errNoEtcd
	}
	return found, nil
}

// askRoles asks about all roles at once, so that raft commits the questions together.
func askRoles(ctx context.Context, auth pb.AuthClient, roles []string) (rights, error) {
	if len(roles) > maxRoles {
		return rights{}, refuse(http.StatusForbidden, "The console takes users with at most %d roles. Use etcdctl, or another user.", maxRoles)
	}
	answers := make([]*pb.AuthRoleGetResponse, len(roles))
	var asking errgroup.Group
	for i, name := range roles {
		asking.Go(contain.Func(func() (err error) {
			answers[i], err = auth.RoleGet(ctx, &pb.AuthRoleGetRequest{Role: name})
			if upstream.Is(err, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCRoleNotFound) {
				return nil // The role has just been taken away.
			}
			return err
		}))
	}
	if err := asking.Wait(); err != nil {
		return rights{}, loginFault(err)
	}
	byRole := make([][]keyspace.Range, len(roles))
	for i, role := range answers {
		for _, p := range role.GetPerm() {
			if p.PermType != authpb.Permission_WRITE {
				byRole[i] = append(byRole[i], keyspace.RangeOf(p.Key, p.RangeEnd))
			}
		}
	}
	return rights{reads: slices.Concat(byRole...), lossShows: lossShowsInReads(byRole)}, nil
}

// loginFault tells etcd's verdict on a login from its silence.
func loginFault(err error) error {
	if upstream.Denied(err) || upstream.Is(err, rpctypes.ErrGRPCUserNotFound) {
		return errLoggedOut
	}
	return errNoEtcd
}

// readable returns the parts of wanted that a visitor may read, and fails if there is none. etcd has
// confirmed each within the last second. Nothing of a key is shown unless it is in one of them.
func (g *gate) readable(ctx context.Context, v visitor, wanted keyspace.Range) ([]keyspace.Range, error) {
	if v.unconfirmed {
		return nil, refuse(http.StatusServiceUnavailable, "etcd does not answer, so it cannot say who may read keys. None is loaded until it does; see the Overview.")
	}
	var candidates, confirmed []keyspace.Range
	for _, r := range v.reads {
		if both, ok := r.Intersect(wanted); ok {
			candidates = append(candidates, both)
		}
	}
	if len(candidates) > maxRanges {
		return nil, refuse(http.StatusUnprocessableEntity, "Your roles have over %d ranges here. Open a longer prefix.", maxRanges)
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	for _, r := range candidates {
		key, end := wireRange(r)
		if err := g.cluster.Auth.Try(ctx, v.credential, key, end); err == nil {
			confirmed = append(confirmed, r)
		} else if !upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
			return nil, loginFault(err)
		}
	}
	if len(confirmed) == 0 {
		return nil, refuse(http.StatusForbidden, "etcd does not let %q read any key here. Ask for a role that does, or log in as another user.", v.user)
	}
	return confirmed, nil
}
