package rig

import (
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// A Permission is for the range from Key to End, as on the wire.
type Permission struct {
	Kind     clientv3.PermissionType
	Key, End string
}

// Read is the permission to read the keys under a prefix, or all keys if that is empty.
func Read(prefix string) Permission {
	return Permission{clientv3.PermissionType(clientv3.PermRead), cmp.Or(prefix, "\x00"), clientv3.GetPrefixRangeEnd(prefix)}
}

// ReadWrite is Read, and the permission to write the same keys.
func ReadWrite(prefix string) Permission {
	p := Read(prefix)
	p.Kind = clientv3.PermissionType(clientv3.PermReadWrite)
	return p
}

// A User is an etcd user with one role, which has the same name.
type User struct {
	name, password string
	permissions    []Permission
}

// NewUser describes a user, for AddUser or EnableAuth.
func NewUser(name, password string, permissions ...Permission) User {
	return User{name, password, permissions}
}

// EnableAuth adds root with a password, adds any other users, and turns auth on.
func EnableAuth(tb TB, admin clientv3.Auth, rootPassword string, others ...User) {
	tb.Helper()
	AddUser(tb, admin, NewUser("root", rootPassword))
	for _, user := range others {
		AddUser(tb, admin, user)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	Must(tb)(admin.AuthEnable(ctx))
}

// Login returns a token from the server at the other end of conn.
func Login(tb TB, conn *grpc.ClientConn, user, password string) string {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	resp, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: password})
	if err != nil {
		tb.Fatalf("logging in as %s: %v", user, err)
	}
	return resp.Token
}

// AddUser adds a user and its role.
func AddUser(tb TB, admin clientv3.Auth, user User) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	Must(tb)(admin.RoleAdd(ctx, user.name))
	Permit(tb, admin, user.name, user.permissions...)
	Must(tb)(admin.UserAdd(ctx, user.name, user.password))
	Must(tb)(admin.UserGrantRole(ctx, user.name, user.name))
}

// Permit adds permissions to a role.
func Permit(tb TB, admin clientv3.Auth, role string, permissions ...Permission) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for _, p := range permissions {
		Must(tb)(admin.RoleGrantPermission(ctx, role, p.Key, p.End, p.Kind))
	}
}
