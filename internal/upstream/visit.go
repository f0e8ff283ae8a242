package upstream

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A Visit is a connection to one chosen member, apart from those that carry calls.
type Visit struct{ member *member }

// Visit connects to m, if that answers with a quorum behind it and may be given
// the proxy's credential.
func (u *Upstream) Visit(ctx context.Context, m *pb.Member) (*Visit, error) {
	if found := u.visit(ctx, *u.wanted.Load(), m.GetClientURLs()); found != nil {
		return &Visit{found}, nil
	}
	return nil, errors.New("the member does not answer at an address that the proxy may use")
}

// Own makes calls with the proxy's own credential. They require a leader.
func (v *Visit) Own() grpc.ClientConnInterface { return v.member.own }

// Callers makes calls with no credential but what their context carries.
func (v *Visit) Callers() grpc.ClientConnInterface { return v.member.callers }

// Close ends the visit.
func (v *Visit) Close() { v.member.close() }

// Login returns a new token of the proxy's own user, from this member.
func (v *Visit) Login(ctx context.Context) (string, error) {
	own := v.member.own
	resp, err := pb.NewAuthClient(own.conn).Authenticate(own.sign(ctx, nil), &pb.AuthenticateRequest{Name: own.user, Password: own.password})
	return resp.GetToken(), err
}

// HasPassword reports whether the proxy has a user to log in as.
func (u *Upstream) HasPassword() bool { return u.wanted.Load().Username != "" }

// Serves reports whether m answers, with a quorum behind it.
func (u *Upstream) Serves(ctx context.Context, m *pb.Member) bool {
	// No password is sent, since a refusal is as good as an answer.
	found := u.visit(ctx, Config{TLS: u.wanted.Load().TLS}, m.GetClientURLs())
	if found != nil {
		found.close()
	}
	return found != nil
}

// mayLogIn reports whether the password may go to e: only where the tracker
// could send it too.
func (c Config) mayLogIn(e Endpoint) bool {
	secure := slices.ContainsFunc(c.Endpoints, func(given Endpoint) bool { return given.TLS })
	return slices.Contains(c.Endpoints, e) || c.MemberSync != 0 && (e.TLS || !secure)
}

// visit connects to the first URL that serves this cluster, or returns nil.
func (u *Upstream) visit(ctx context.Context, cfg Config, clientURLs []string) *member {
	for _, url := range clientURLs {
		e, err := ParseEndpoint(url, false)
		if err != nil || cfg.Username != "" && !cfg.mayLogIn(e) {
			continue
		}
		if m, err := newMember(e, cfg, u.id); err == nil {
			if v := probe(ctx, m); v.err == nil && (v.header == nil || v.header.ClusterId == u.Origin().Cluster) {
				return m
			}
			m.close()
		}
	}
	return nil
}
