//! Users and groups, read from the sandbox's own files: a static program has no name service.

use std::{fs, io};

pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    /// `USER[:GROUP]`, by name or number, as an image's configuration has it. Empty for root.
    pub fn find(named: &str) -> io::Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::parse(named, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn parse(named: &str, passwd: &str, group_file: &str) -> io::Result<Self> {
        let (user, group) = named.split_once(':').unwrap_or((named, ""));
        let user = if user.is_empty() { "0" } else { user };
        let number = |row: &[&str], column: usize| row.get(column)?.parse::<u32>().ok();
        let id = |what, name: &str, row: Option<&Vec<&str>>| {
            let id = name.parse().ok().or_else(|| number(row?, 2));
            id.filter(|id| *id != u32::MAX)
                .ok_or_else(|| io::Error::other(format!("it has no {what} {name:?}")))
        };
        let (users, groups) = (rows(passwd), rows(group_file));
        let row = users.iter().find(|row| row[0] == user || row.get(2) == Some(&user));
        let gid = match group {
            "" => row.and_then(|row| number(row, 3)).unwrap_or(0),
            name => id("group", name, groups.iter().find(|row| row[0] == name))?,
        };
        let is_member = |group: &&Vec<&str>| {
            let members = group.get(3).unwrap_or(&"");
            row.is_some_and(|row| members.split(',').any(|member| member == row[0]))
        };
        let others = groups.iter().filter(is_member).filter_map(|row| number(row, 2));
        Ok(Self {
            uid: id("user", user, row)?,
            gid,
            groups: [gid].into_iter().chain(others.filter(|_| group.is_empty())).collect(),
            home: row.and_then(|row| row.get(5)).unwrap_or(&"/").to_string(),
        })
    }
}

fn rows(file: &str) -> Vec<Vec<&str>> {
    file.lines().map(|line| line.split(':').collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::User;

    #[test]
    fn users_are_found_as_docker_finds_them() {
        let passwd = "root:x:0:0::/root:/bin/sh\r\n\nbroken\napp:x:1000:100::/home/app:/bin/sh";
        let group = "users:x:100:\naudio:x:29:other,app\nstaff:x:50:";
        let find = |named| {
            let user = User::parse(named, passwd, group).map_err(|error| error.to_string())?;
            Ok::<_, String>((user.uid, user.groups, user.home))
        };
        assert_eq!(find(""), Ok((0, vec![0], "/root".into())));
        assert_eq!(find("app"), Ok((1000, vec![100, 29], "/home/app".into())));
        assert_eq!(find("1000"), find("app"));
        assert_eq!(find("app:staff"), Ok((1000, vec![50], "/home/app".into())));
        assert_eq!(find("7:8"), Ok((7, vec![8], "/".into())));
        assert_eq!(find("broken"), Err("it has no user \"broken\"".into()));
        assert_eq!(find("app:none"), Err("it has no group \"none\"".into()));
    }
}
