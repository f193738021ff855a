//! Draws history in text, one lane for each line of descent.

/// Feed it commits with children before their parents.
#[derive(Default)]
pub struct Graph {
    /// The commit that each lane is waiting for.
    lanes: Vec<Option<String>>,
}

/// The part of the drawing that belongs to one commit.
pub struct Rows {
    /// Where branches that started from this commit join, if any do.
    pub before: Option<String>,
    pub commit: String,
    /// Where a merge's parents part, if it is one.
    pub after: Option<String>,
}

impl Graph {
    pub fn advance(&mut self, id: &str, parents: &[String]) -> Rows {
        let waiting: Vec<usize> =
            (0..self.lanes.len()).filter(|&lane| self.lanes[lane].as_deref() == Some(id)).collect();
        let (own, joining) = match waiting.split_first() {
            Some((&own, joining)) => (own, joining),
            None => (self.occupy(id), &[][..]),
        };
        let before = self.connect(own, joining, '╯', '╰');
        for &lane in joining {
            self.lanes[lane] = None;
        }
        let commit = self.row(|lane| (lane == own).then_some('*'), 0..0);
        self.lanes[own] = parents.first().cloned();
        let parting: Vec<usize> =
            parents.iter().skip(1).map(|parent| self.occupy(parent)).collect();
        let after = self.connect(own, &parting, '╮', '╭');
        Rows { before, commit, after }
    }

    fn occupy(&mut self, id: &str) -> usize {
        let free = self.lanes.iter().position(Option::is_none).unwrap_or_else(|| {
            self.lanes.push(None);
            self.lanes.len() - 1
        });
        self.lanes[free] = Some(id.to_owned());
        free
    }

    fn connect(&self, own: usize, others: &[usize], right: char, left: char) -> Option<String> {
        let span = own.min(*others.iter().min()?)..own.max(*others.iter().max()?);
        let mark = |lane| match lane {
            _ if lane == own => Some(if own == span.start { '├' } else { '┤' }),
            _ if others.contains(&lane) => Some(if lane > own { right } else { left }),
            _ => None,
        };
        Some(self.row(mark, span.clone()))
    }

    fn row(&self, mark: impl Fn(usize) -> Option<char>, span: std::ops::Range<usize>) -> String {
        let mut row = String::new();
        for (lane, waiting) in self.lanes.iter().enumerate() {
            let gap = if span.contains(&lane) { '─' } else { ' ' };
            row.push(mark(lane).unwrap_or(if waiting.is_some() { '│' } else { gap }));
            row.push(gap);
        }
        row.trim_end().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_parts_and_joins() {
        let mut graph = Graph::default();
        let mut drawing = Vec::new();
        for (id, parents) in [("m", "ab"), ("b", "r"), ("a", "r"), ("r", "")] {
            let parents: Vec<String> = parents.chars().map(String::from).collect();
            let rows = graph.advance(id, &parents);
            drawing.extend(rows.before);
            drawing.push(format!("{} {id}", rows.commit));
            drawing.extend(rows.after);
        }
        assert_eq!(drawing, ["* m", "├─╮", "│ * b", "* │ a", "├─╯", "* r"]);
    }
}
