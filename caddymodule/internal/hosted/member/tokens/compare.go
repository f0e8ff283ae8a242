package tokens

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// sampleKey is read with a sample token, and never written.
const sampleKey = "/_etcd/auth_token"

// Compare says how the tokens of a member with these options would differ from those of the
// member behind cluster, or returns nil. own is the proxy's login there, if it has one.
//
// Only a login shows that a member has simple tokens, or that it has not. So without own,
// simple options pass. With auth off there is nothing to compare.
func Compare(ctx context.Context, options Options, cluster grpc.ClientConnInterface, own upstream.Credential) error {
	signer, err := options.Load()
	if err != nil {
		return err
	}
	sample, err := signer.sample()
	if err != nil {
		return err
	}
	_, err = pb.NewKVClient(cluster).Range(upstream.ByToken(sample).On(ctx), &pb.RangeRequest{Key: []byte(sampleKey), CountOnly: true})
	authOff := err == nil
	// A member that verifies the sample goes on to complain that it names no user.
	verified := upstream.Is(err, rpctypes.ErrGRPCUserEmpty)
	switch {
	case authOff || verified:
		return nil
	case !upstream.Is(err, rpctypes.ErrGRPCInvalidAuthToken):
		return fmt.Errorf("comparing auth_token with the cluster's: %w", err)
	case signer.simple() && own.HasJWT():
		return errors.New("the cluster signs JWTs, and this node's member has simple tokens; set auth_token to the cluster's --auth-token")
	case signer.simple():
		return nil
	case own.HasJWT():
		return errors.New("the cluster signs JWTs with another key or method; set auth_token to the cluster's --auth-token, with the same priv-key")
	case own.Token() != "":
		return errors.New("the cluster has simple tokens, and this node's member signs JWTs; remove auth_token, or set it to simple")
	}
	return errors.New("the cluster has simple tokens, or signs JWTs with another key or method; set auth_token to the cluster's --auth-token")
}
