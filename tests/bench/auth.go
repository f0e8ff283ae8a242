package main

import (
	"context"
	"crypto/ecdsa"
	"errors"
	"os"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A tokenKind is how etcd makes tokens. The zero one is for auth off.
type tokenKind string

const (
	simpleTokens tokenKind = "simple"
	jwtTokens    tokenKind = "jwt"
)

// All users have one password. "mirror" may read every key, and "tenant" those of space 0.
const password = "secret"

// tokenFlags makes logins quick and long-lived, as they are not what is measured.
func (t *trial) tokenFlags(kind tokenKind) []string {
	flags := []string{"--bcrypt-cost=4", "--auth-token-ttl=3600"}
	if kind == jwtTokens {
		_, keyFile, _ := rig.SelfSigned(t, "tokens")
		pem, readErr := os.ReadFile(keyFile)
		key, err := jwt.ParseECPrivateKeyFromPEM(pem)
		if err := errors.Join(readErr, err); err != nil {
			t.Fatalf("the key for tokens: %v", err)
		}
		t.logins.key = key
		flags = append(flags, "--auth-token=jwt,sign-method=ES256,ttl=1h,priv-key="+keyFile)
	}
	return flags
}

// logins is what a trial with auth on has to make tokens with.
type logins struct {
	// key is nil for simple tokens.
	key *ecdsa.PrivateKey
	// root is for writers, and tenant for watchers.
	root, tenant string
}

// logIn turns auth on, and gets the tokens of root and the tenant.
func (t *trial) logIn() {
	admin := t.etcd.Client()
	key, end := workload{}.everything()
	watched := rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: string(key), End: string(end)}
	rig.EnableAuth(t, admin, password, rig.NewUser("mirror", password, rig.Read("")), rig.NewUser("tenant", password, watched))
	t.getTokens()
}

func (t *trial) getTokens() {
	admin := t.etcd.Client()
	for user, token := range map[string]*string{"root": &t.logins.root, "tenant": &t.logins.tenant} {
		resp, err := admin.Authenticate(t.ctx, user, password)
		rig.Must(t)(resp, err)
		*token = resp.Token
	}
}

// distinctLogins returns n different tokens of the tenant. etcd would give the same JWT to all who
// log in within a second, so those are signed here, with its key and different times.
func (t *trial) distinctLogins(ctx context.Context, n int) ([]string, error) {
	tokens, auth := make([]string, n), pb.NewAuthClient(t.etcd.Client().ActiveConnection())
	return tokens, inParallel(ctx, n, 8, func(ctx context.Context, i int) (err error) {
		if t.logins.key == nil {
			resp, err := auth.Authenticate(ctx, &pb.AuthenticateRequest{Name: "tenant", Password: password})
			tokens[i] = resp.GetToken()
			return err
		}
		claims := jwt.MapClaims{}
		if _, _, err := jwt.NewParser().ParseUnverified(t.logins.tenant, claims); err != nil {
			return err
		}
		claims["exp"] = time.Now().Add(time.Hour).Unix() + int64(i)*10
		tokens[i], err = jwt.NewWithClaims(jwt.SigningMethodES256, claims).SignedString(t.logins.key)
		return err
	})
}

// as has every call of a connection carry a token, unless that is empty.
func as(token string) grpc.DialOption {
	if token == "" {
		return grpc.EmptyDialOption{}
	}
	return grpc.WithPerRPCCredentials(bearer(token))
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"token": string(b)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }
